"""The start-up check keeps right parts on and turns wrong ones off, on models that round badly."""

import dataclasses

import pytest
import torch
from peft import LoraConfig, get_peft_model

import hf_clm
from hf_clm.data.sampling.workload import Workload
from hf_clm.model.anatomy import blocks, parameter_count
from hf_clm.model.skeleton import model_to_probe
from hf_clm.speed import comparison, head_loss, objective
from hf_clm.speed.comparison import Disagreement
from hf_clm.speed.probe import Trial
from hf_clm.speed.speed_ups import document_mask, fused_lora, one_by_one
from hf_clm.speed.tuning import tune
from hf_clm.system.device import device_at
from tests import support
from tests.speed import faults
from tests.speed.faults import PRECISIONS, RAGGED, arguments, ill_conditioned, path_and_check

DROPOUT = {"resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1}
MODELS = {"llama": {}, "gpt2": DROPOUT}
CHANGES = {"reversed": torch.neg, "missing": torch.zeros_like, "too large": lambda gradient: 1.25 * gradient}
COMPILED = {"torch_compile_backend": "aot_eager"}


@pytest.fixture(autouse=True)
def _with_float16(monkeypatch):
    support.give_the_cpu(monkeypatch, fp16=True)
    hf_clm.system.console.forget_notes()


@pytest.mark.parametrize("kind", MODELS)
def test_the_models_round_as_badly_as_trained_ones(kind):
    """SmolLM2-135M's own bfloat16 is off by about 0.3 in its worst tensor."""
    *_, probe = path_and_check(ill_conditioned(kind, **MODELS[kind]), arguments("bf16"))
    assert max(probe.rounding(Trial(probe.precision)).values()) > 0.25
    assert max(probe.rounding(Trial(probe.precision, fresh=True)).values()) < 0.05


@pytest.mark.slow_after_first
@pytest.mark.parametrize("compiled", [{}, COMPILED], ids=["eager", "compiled"])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", MODELS)
def test_the_right_path_passes_and_a_wrong_gradient_in_any_tensor_does_not(kind, precision, compiled):
    model = ill_conditioned(kind, **MODELS[kind])
    path, check, _ = path_and_check(model, arguments(precision, **compiled), Workload(24, 24, steps=1))
    check(path)
    for number, (name, _) in enumerate(model.named_parameters()):
        change = list(CHANGES.values())[(number + len(precision + kind) + bool(compiled)) % len(CHANGES)]
        with faults.wrong_gradient(model, path, name, change), pytest.raises(Disagreement, match=f"for {name} differs"):
            check(path)


def test_every_entry_of_a_large_gradient_counts():
    gradient = torch.zeros(51_200, 256)
    for row in (1, 25_001, 51_199):
        one = gradient.index_put((torch.tensor([row]), torch.tensor([row % 256])), torch.ones(1))
        assert comparison.sketch(one).norm() == pytest.approx(1, abs=0.5)
    wanted = torch.randn(51_200, 256)
    outcomes = [comparison.Outcome(1.0, {"head": comparison.sketch(g)}) for g in (-wanted, wanted)]
    assert comparison.relative_errors(*outcomes) == {"head": pytest.approx(2)}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "fault",
    [
        lambda hidden, weight, bias, targets, head: head_loss.head_loss(hidden, weight, None, targets, head),
        lambda *given: head_loss.head_loss(*given[:4], dataclasses.replace(given[4], scale=1.02)),
        lambda *given: 1.02 * head_loss.head_loss(*given),
    ],
    ids=["lost bias", "scaled logits", "scaled loss"],
)
def test_a_wrong_head_turns_only_itself_off(fault, precision, monkeypatch, capsys):
    monkeypatch.setattr(objective, "head_loss", fault)
    tuning = tune(ill_conditioned("gptj", **DROPOUT), arguments(precision), RAGGED)
    assert tuning.objective.head is None and "no padding" in tuning.labels
    assert capsys.readouterr().out.count(" is off") == 1


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_fault_that_only_half_precision_has(precision, monkeypatch, capsys):
    def fault(hidden, weight, bias, targets, head):
        return head_loss.head_loss(hidden, weight.detach() if head.dtype else weight, bias, targets, head)

    monkeypatch.setattr(objective, "head_loss", fault)
    assert tune(ill_conditioned("llama"), arguments(precision), RAGGED).objective.head is None
    assert "its gradient for lm_head.weight differs" in capsys.readouterr().out


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", MODELS)
def test_a_leak_between_documents(kind, precision, monkeypatch, capsys):
    attend = one_by_one.Lengths.attend
    monkeypatch.setattr(
        one_by_one.Lengths, "attend", lambda self, *rest: attend(type(self)([sum(self.lengths)]), *rest)
    )
    tuning = tune(ill_conditioned(kind, **MODELS[kind]), arguments(precision), Workload(24, 24, True, steps=1))
    assert "attention by document is off" in capsys.readouterr().out
    assert tuning.objective.layout.by_document is document_mask.arrange


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kind", MODELS)
def test_a_leak_in_compiled_code_alone(kind, monkeypatch, capsys):
    attend = document_mask.Mask.attend

    def leaky(self, *rest):
        return attend(
            type(self)(torch.ones_like(self.allowed).tril()) if torch.compiler.is_compiling() else self, *rest
        )

    monkeypatch.setattr(document_mask.Mask, "attend", leaky)
    torch.compiler.reset()
    args = arguments("bf16", torch_compile_backend="eager")
    tuning = tune(ill_conditioned(kind, **MODELS[kind]), args, Workload(24, 24, True, steps=1))
    assert "compilation is off" in capsys.readouterr().out and tuning.objective.compiled is None


@pytest.mark.slow
def test_a_frozen_bias_that_compiled_code_alone_loses(capsys):
    model = ill_conditioned("gpt2", **DROPOUT)
    layer = model.transformer.h[1].mlp.c_proj
    layer.bias.requires_grad_(False)
    layer.register_forward_hook(lambda _, __, output: output - layer.bias if torch.compiler.is_compiling() else output)
    torch.compiler.reset()
    assert tune(model, arguments("bf16", torch_compile_backend="eager"), RAGGED).objective.compiled is None
    assert "compilation is off: the last hidden states differ" in capsys.readouterr().out


def test_a_compiler_with_its_own_dropout_draws_is_checked_without_dropout(capsys):
    def backend(graph, _):
        return lambda *inputs: (torch.rand(7), graph(*inputs))[1]

    torch._dynamo.register_backend(backend, "draws_first")
    tuning = tune(ill_conditioned("gpt2", **DROPOUT), arguments("bf16", torch_compile_backend="draws_first"), RAGGED)
    assert "compiled whole" in tuning.labels and " is off" not in capsys.readouterr().out


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("kind", MODELS)
def test_adapters_that_start_at_zero_hide_no_fault(kind, dropout, monkeypatch, capsys):
    config = LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=dropout, fan_in_fan_out=kind == "gpt2"
    )
    model = get_peft_model(ill_conditioned(kind, **MODELS[kind]), config)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    assert "fused LoRA" in tune(model, arguments("bf16"), RAGGED).labels
    assert support.distance(before, model.state_dict()) == 0

    backward, lost = fused_lora._FusedLora.backward, 1 if dropout else 4  # the dropped input's gradient, or A's
    broken = staticmethod(lambda *given: tuple(None if n == lost else g for n, g in enumerate(backward(*given))))
    monkeypatch.setattr(fused_lora._FusedLora, "backward", broken)
    assert "fused LoRA" not in tune(model, arguments("bf16"), RAGGED).labels
    assert "fused LoRA is off: its gradient for" in capsys.readouterr().out


def test_weights_in_half_precision_are_checked_in_float32_and_left_as_they_are(monkeypatch, capsys):
    model = ill_conditioned("llama").bfloat16()
    before = {name: (parameter.data_ptr(), parameter.dtype) for name, parameter in model.named_parameters()}
    assert "head loss in chunks" in tune(model, arguments("fp32"), RAGGED).labels
    assert before == {name: (parameter.data_ptr(), parameter.dtype) for name, parameter in model.named_parameters()}
    monkeypatch.setattr(objective, "head_loss", lambda *given: 1.005 * head_loss.head_loss(*given))
    assert tune(model, arguments("fp32"), RAGGED).objective.head is None


def test_float16_is_checked_with_a_loss_scale():
    """Without one, these gradients would be zero on both sides, and anything would pass."""
    model = support.tiny_model("llama")
    with torch.no_grad():
        model.lm_head.weight *= 1e-4
    *_, probe = path_and_check(model, arguments("fp16"))
    assert probe.rounding(Trial(probe.precision))["model.layers.1.mlp.down_proj.weight"] < 0.05


def test_a_model_too_large_for_a_float32_copy_is_checked_on_a_small_one_with_adapters(monkeypatch, capsys):
    support.give_the_cpu(monkeypatch, memory=1000)
    model = get_peft_model(ill_conditioned("llama").bfloat16(), LoraConfig(task_type="CAUSAL_LM"))
    subject = model_to_probe(model, device_at(torch.device("cpu")), sharded=False)
    assert len(blocks(subject)) == 2 and parameter_count(subject, True) * 3 == parameter_count(model, True) * 2
    tuning = tune(model, arguments("bf16", merge_micro_batches=1), RAGGED)
    assert (
        tuning.objective.model is model and "fused LoRA" in tuning.labels and " is off" not in capsys.readouterr().out
    )


@pytest.mark.slow
def test_compiled_fp8_is_judged_by_its_own_rounding(capsys):
    tuning = tune(ill_conditioned("llama"), arguments("bf16", fp8="emulate", **COMPILED), Workload(16, 16, steps=1))
    assert {"fp8 in 21 layers", "compiled whole"} <= set(tuning.labels) and " is off" not in capsys.readouterr().out
