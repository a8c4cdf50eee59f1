"""The tuned path under each kind of adapter and on quantized weights, against peft and bitsandbytes themselves."""

import dataclasses
import functools

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import hf_clm
from hf_clm.model import quantization
from hf_clm.speed import quantized_weight
from hf_clm.speed.comparison import Disagreement
from hf_clm.speed.speed_ups import quantized_layers
from hf_clm.speed.tuning import expected_tuning, tune
from tests import support
from tests.speed import faults
from tests.speed.faults import RAGGED, arguments, ill_conditioned

QUANTIZERS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nested fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}
DEQUANTIZED = "weights dequantized for each matmul"
HEAD = "head loss in chunks"
ROWS = support.id_rows(5, shortest=4, longest=20)
NEW_TOKENS = [ROWS[0][1], ROWS[1][2], 7]  # Two of them are targets.
lora = functools.partial(peft.LoraConfig, task_type="CAUSAL_LM", r=4, target_modules="all-linear")


@pytest.fixture(autouse=True)
def _with_float16(monkeypatch):
    support.give_the_cpu(monkeypatch, fp16=True)
    hf_clm.system.console.forget_notes()


def quantized(model, quantizer):
    model.save_pretrained("base")
    settings = BitsAndBytesConfig(**QUANTIZERS[quantizer])
    loaded = AutoModelForCausalLM.from_pretrained("base", quantization_config=settings, device_map={"": "cpu"})
    quantization.keep_weights_unchanged(loaded)  # A run does so too.
    return loaded


def adapted(model, config):
    """With adapters that have left their start, as after some training."""
    model = peft.get_peft_model(model, config).train()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def taken_gradients(model):
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    model.zero_grad()
    return gradients


def tuned_pass(objective):
    batch = objective.arrange(hf_clm.ClmCollator()([{"input_ids": row} for row in ROWS]))
    with objective.active(batch.maskless):
        loss = objective.loss(objective.model, batch)
        loss.backward()
    return loss.item()


def assert_trains_as_the_model_does(objective):
    """The model's own forward gets one row at a time."""
    model = objective.model
    loss = tuned_pass(objective)
    found = taken_gradients(model)
    own_loss = support.summed_loss(model, ROWS)
    own_loss.backward()
    wanted = taken_gradients(model)
    assert loss == pytest.approx(own_loss.item(), rel=1e-5)
    assert wanted and found.keys() == wanted.keys()
    for name in wanted:
        assert (found[name] - wanted[name]).norm() <= 1e-3 * wanted[name].norm() + 1e-6, name


@pytest.mark.parametrize(
    ("kind", "quantizer", "use_dora"),
    [
        ("llama", "nf4", False),
        ("gpt2", "nested fp4", False),
        ("phi", "int8", False),
        ("gpt2", "nf4", True),
        ("phi", "int8", True),
    ],
)
def test_a_quantized_model_gets_the_gradients_that_bitsandbytes_gives(kind, quantizer, use_dora, capsys):
    some_layers = {"llama": ["q_proj", "down_proj"], "gpt2": ["c_attn"], "phi": ["v_proj", "fc1"]}[kind]
    model = adapted(quantized(ill_conditioned(kind), quantizer), lora(target_modules=some_layers, use_dora=use_dora))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    tuning = tune(model, arguments("fp32"), RAGGED)
    assert {HEAD, "no padding", DEQUANTIZED, "fused DoRA" if use_dora else "fused LoRA"} <= set(tuning.labels)
    assert " is off" not in capsys.readouterr().out
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert_trains_as_the_model_does(tuning.objective)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quantizer", "precision"), [("nf4", "bf16"), ("nested fp4", "fp16"), ("int8", "bf16"), ("int8", "fp32")]
)
def test_the_check_accepts_a_quantized_model_and_no_wrong_gradient_in_it(quantizer, precision):
    model = peft.get_peft_model(quantized(ill_conditioned("llama"), quantizer), lora(lora_dropout=0.1))
    args = arguments(precision)
    path = expected_tuning(support.setup_for(model, args, RAGGED)).objective
    probe = faults.probe_for(model, args)
    faults.check(probe, path)
    name = "base_model.model.model.layers.1.mlp.up_proj.lora_A.default.weight"
    one_percent_off = faults.wrong_gradient(model, path, name, lambda gradient: 1.01 * gradient)
    with one_percent_off, pytest.raises(Disagreement, match=f"{name} differs"):
        faults.check(probe, path)


@pytest.mark.parametrize("in_half_precision_only", [False, True])
def test_wrongly_dequantized_weights_leave_the_layers_to_bitsandbytes(in_half_precision_only, monkeypatch, capsys):
    dequantized = quantized_weight.QuantizedWeight.dequantized

    def too_large(weight, dtype):
        is_spared = in_half_precision_only and dtype == torch.float32
        return dequantized(weight, dtype) * (1 if is_spared else 1.1)

    monkeypatch.setattr(quantized_weight.QuantizedWeight, "dequantized", too_large)
    model = peft.get_peft_model(quantized(ill_conditioned("llama"), "nf4"), lora())
    labels = tune(model, arguments("bf16"), RAGGED).labels
    assert HEAD in labels and DEQUANTIZED not in labels and "fused LoRA" not in labels
    assert capsys.readouterr().out.count(" is off") == 1


@pytest.mark.parametrize("quantizer", ["nested fp4", "int8"])
def test_the_check_leaves_the_scales_as_they_were(quantizer):
    model = adapted(quantized(ill_conditioned("llama"), quantizer), lora(target_modules=["up_proj"], use_dora=True))
    before = support.summed_loss(model, ROWS).item()
    assert "fused DoRA" in tune(model, arguments("bf16"), RAGGED).labels
    assert support.summed_loss(model, ROWS).item() == before


def test_layers_that_compute_in_a_narrower_type_than_the_model_keep_it(capsys):
    model = peft.get_peft_model(quantized(support.tiny_model("llama"), "nf4"), lora())
    quantization.compute_in(model, torch.bfloat16)
    labels = tune(model, arguments("fp32"), RAGGED).labels
    assert HEAD in labels and DEQUANTIZED not in labels
    assert "the quantized layers compute in torch.bfloat16" in capsys.readouterr().out


@pytest.mark.slow_after_first
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("use_dora", [False, True], ids=["LoRA", "DoRA"])
def test_no_dequantized_weight_is_kept_for_backward(use_dora, compiled):
    wide = support.tiny_model("llama", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    config = lora(target_modules=["up_proj"], use_dora=use_dora, lora_dropout=0.1)
    model = peft.get_peft_model(quantized(wide, "int8"), config).train()
    args = arguments("fp32", **({"torch_compile_backend": "aot_eager"} if compiled else {}))
    objective = expected_tuning(support.setup_for(model, args, RAGGED)).objective
    assert (objective.compiled is not None) == compiled
    kept = []
    torch.compiler.reset()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        tuned_pass(objective)
    assert {tensor.dtype for tensor in kept if tensor.shape == (256, 256)} == {torch.int8}


class LargestTensor(TorchDispatchMode):
    """Of those with a column for each id."""

    rows = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dim() > 1 and result.shape[-1] >= support.VOCABULARY:
            self.rows = max(self.rows, result.shape[:-1].numel())
        return result


@pytest.mark.parametrize("in_tiles", [False, True], ids=["chunks", "tiles"])
@pytest.mark.parametrize(
    ("kind", "tied", "given"),
    [
        ("llama", True, {"trainable_token_indices": NEW_TOKENS}),
        ("phi", False, {"trainable_token_indices": {"embed_tokens": NEW_TOKENS, "lm_head": NEW_TOKENS}}),
        ("phi", False, {"modules_to_save": ["lm_head", "final_layernorm"]}),
        ("llama", True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
    ids=["tied tokens", "untied tokens", "saved head", "saved tied head"],
)
def test_a_head_that_peft_has_wrapped_never_holds_all_the_logits(kind, tied, given, in_tiles):
    model = adapted(ill_conditioned(kind, tie_word_embeddings=tied), lora(**given))
    tuning = tune(model, arguments("fp32"), RAGGED if in_tiles else dataclasses.replace(RAGGED, steps=0))
    assert HEAD in tuning.labels and ("logits in cache-sized tiles" in tuning.labels) == in_tiles
    objective = tuning.with_head(dataclasses.replace(tuning.objective.head, chunk=40)).objective
    assert_trains_as_the_model_does(objective)
    with LargestTensor() as largest:
        tuned_pass(objective)
    assert largest.rows <= 40 < sum(map(len, ROWS))

    losses, _, _ = objective.scores(objective.arrange(hf_clm.ClmCollator()([{"input_ids": row} for row in ROWS])))
    assert losses.sum().item() == pytest.approx(support.summed_loss(model, ROWS).item(), rel=1e-5)


PROJECTIONS = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "down_proj"]}
METHODS = {
    "DoRA": (lora(use_dora=True), "fused DoRA"),
    "rsLoRA": (lora(use_rslora=True), "fused LoRA"),
    "LoRA with biases": (lora(lora_bias=True), "no padding"),
    "ranks by layer": (lora(rank_pattern={"q_proj": 2}, alpha_pattern={"v_proj": 1}), "fused LoRA"),
    "aLoRA": (lora(alora_invocation_tokens=ROWS[1][1:3]), "no attention mask"),
    "IA3": (peft.IA3Config(task_type="CAUSAL_LM"), "no padding"),
    "LoHa": (peft.LoHaConfig(**PROJECTIONS), "no padding"),
    "LoKr": (peft.LoKrConfig(**PROJECTIONS), "no padding"),
    "OFT": (peft.OFTConfig(**PROJECTIONS, oft_block_size=8), "no padding"),
    "VeRA": (peft.VeraConfig(**PROJECTIONS, r=4), "no padding"),
    "LN tuning": (peft.LNTuningConfig(task_type="CAUSAL_LM"), "no padding"),
}


@pytest.mark.parametrize("method", METHODS)
def test_each_method_gets_its_own_gradients(method, capsys):
    config, label = METHODS[method]
    tuning = tune(adapted(support.tiny_model("llama"), config), arguments("fp32"), RAGGED)
    assert {HEAD, label} <= set(tuning.labels) and " is off" not in capsys.readouterr().out
    assert_trains_as_the_model_does(tuning.objective)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_dora_with_dropout_is_accepted(kind, precision, capsys):
    config = lora(use_dora=True, lora_dropout=0.2, fan_in_fan_out=kind == "gpt2")
    tuning = tune(adapted(ill_conditioned(kind), config), arguments(precision), RAGGED)
    assert "fused DoRA" in tuning.labels and " is off" not in capsys.readouterr().out


def test_an_adapter_on_the_head_gets_the_logits(capsys):
    model = adapted(support.tiny_model("llama"), lora(target_modules=["q_proj", "lm_head"]))
    tuning = tune(model, arguments("fp32"), RAGGED)
    assert "the head loss is off" in capsys.readouterr().out
    assert_trains_as_the_model_does(tuning.objective)


@pytest.mark.parametrize("trained", ["lm_head", "embed_tokens", "layers.1.", "norm"])
def test_frozen_parts(trained, capsys):
    model = support.tiny_model("llama")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    tuning = tune(model, arguments("fp32"), RAGGED)
    assert HEAD in tuning.labels and " is off" not in capsys.readouterr().out
    assert_trains_as_the_model_does(tuning.objective)


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_weights_are_dequantized_as_bitsandbytes_does_it_and_into_the_same_memory(quantizer):
    model = quantized(support.tiny_model("llama", hidden_size=40, intermediate_size=50), quantizer)
    layers = quantized_layers.forwards(model)
    for layer in layers:  # The MLP's weights end in the middle of a block.
        found = quantized_weight.QuantizedWeight.of(layer).dequantized(torch.float32)
        assert torch.allclose(found, quantization.dequantized_weight(layer), rtol=1e-6, atol=0)
    attention = model.model.layers[0].self_attn
    first, second = (quantized_weight.QuantizedWeight.of(layer) for layer in (attention.q_proj, attention.k_proj))
    held = first.dequantized(torch.float32)
    assert second.dequantized(torch.float32).data_ptr() == held.data_ptr()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "head"),
    [
        ({"fsdp": True}, {"modules_to_save": ["lm_head"]}),
        ({"deepspeed": support.zero(3)}, {"trainable_token_indices": NEW_TOKENS}),
    ],
    ids=["FSDP2", "ZeRO-3"],
)
def test_dora_with_a_wrapped_head_trains_in_shards_as_on_the_models_own_path(backend, head, settings):
    config = {"peft_type": "LORA", "r": 4, "use_dora": True, **head}
    support.tiny_model("llama", tie_word_embeddings=True).save_pretrained("tied")
    settings |= {"model_name_or_path": "tied", "peft_config": config, "max_steps": 3}
    hf_clm.train(settings, fast=False, output_dir="plain")
    output = support.forked(settings | backend, processes=2)
    assert HEAD in output and " is off" not in output and "did not run" not in output
    assert support.logged("out", "train/loss") == pytest.approx(support.logged("plain", "train/loss"), abs=1e-5)
    assert support.distance("out", "plain") < 1e-4
