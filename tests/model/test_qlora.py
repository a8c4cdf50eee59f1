"""Adapters on a base model in 4 or 8 bits."""

import re
from pathlib import Path

import peft
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, set_seed

import hf_clm
from hf_clm.backends.gathering import whole_weights
from hf_clm.commands import scoring
from hf_clm.config.settings import from_python
from hf_clm.job.preparing import prepare_job
from hf_clm.model import quantization
from hf_clm.model.export import write_model
from hf_clm.model.origin import ModelOrigin
from hf_clm.model.rehearsal import rehearse_export
from hf_clm.model.verification import difference_when_loaded, verify_export
from tests import support

IDS = torch.tensor([[1, 5, 7, 9, 11, 3]])
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
INT8 = {"load_in_8bit": True}
QLORA = {"lora_r": 4, "load_in_4bit": True, "learning_rate": 1e-2}
SOME = {"target_modules": ["q_proj", "v_proj"]}
TIED = {"tie_word_embeddings": True}
pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings", "ignore:.*fan_in_fan_out")


def quantized(folder, settings=NF4, **keywords):
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=BitsAndBytesConfig(**settings), **keywords)
    quantization.keep_weights_unchanged(model)
    return model


def adapted(kind, changes, settings, method, **keywords):
    support.tiny_model(kind, **changes).save_pretrained("base")
    model = peft.get_peft_model(quantized("base", settings, **keywords), method)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


@torch.no_grad()
def logits(model):
    """In training mode, since on a CPU an 8-bit layer then leaves its inputs unrounded. Nothing here has dropout."""
    if isinstance(model, str):
        model = AutoModelForCausalLM.from_pretrained(model)
    return model.train()(input_ids=IDS).logits


def assert_same(model, other):
    torch.testing.assert_close(logits(model), logits(other), rtol=0, atol=1e-5)


def adapter_weights(folder):
    return load_file(Path(folder, "adapter_model.safetensors"))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"load_in_4bit": True}, NF4),
        ({"load_in_4bit": True, "fast": False, "activation_checkpointing": True}, NF4),
        (
            {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "use_bnb_nested_quant": True},
            {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": True},
        ),
        (INT8, INT8),
    ],
)
def test_it_trains_as_peft_does_in_a_plain_loop_and_ends_with_a_plain_model(base, ours, theirs):
    rows = support.id_rows(16, shortest=12, longest=12)
    model = quantized(base, theirs)
    set_seed(42)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, betas=(0.9, 0.98), eps=1e-6, weight_decay=0.01)
    for ids in torch.tensor(rows * 2).split(4):
        model.train()(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    hf_clm.train(
        model=base, train_file=support.write_jsonl("rows.jsonl", rows), output_dir="out", lora_r=4, use_cpu=True,
        per_device_train_batch_size=2, global_batch_size=4, num_train_epochs=2, learning_rate=1e-2, seed=42,
        train_sampling_strategy="sequential", lr_scheduler_type="constant", adam_epsilon=1e-6, eval_strategy="no",
        **ours,
    )  # fmt: skip

    assert support.distance(adapter_weights("out/adapter"), peft.get_peft_model_state_dict(model)) < 1e-5
    assert_same("out", peft.PeftModel.from_pretrained(quantized(base, theirs), "out/epoch-2"))
    assert "quantization_config" not in support.read("out", "config.json")
    assert {name: (each.shape, each.dtype) for name, each in support.weights("out").items()} == {
        name: (each.shape, each.dtype) for name, each in support.weights(base).items()
    }
    card = Path("out/README.md").read_text()
    size = sum(weight.numel() for weight in support.weights(base).values())
    assert "- qlora" in card and "QLoRA" in card and f"{size:,} parameters" in card


@pytest.mark.parametrize(
    ("kind", "changes", "settings", "method"),
    [
        ("gpt2", {}, NF4, peft.LoraConfig(target_modules="all-linear", bias="all")),
        ("gpt2", {}, INT8, peft.LoraConfig()),
        ("llama", TIED, NF4, peft.LoraConfig(use_dora=True, modules_to_save=["lm_head", "norm"], **SOME)),
        ("llama", {}, INT8, peft.LoraConfig(use_dora=True, **SOME)),
        ("llama", TIED, NF4, peft.LoraConfig(trainable_token_indices=[1, 5], **SOME)),
        ("llama", TIED, NF4, peft.IA3Config()),
        ("mixtral", {}, NF4, peft.LoraConfig(target_modules="all-linear")),
    ],
)
def test_the_merged_model_gives_the_trained_logits_and_leaves_the_model_unchanged(kind, changes, settings, method):
    model = adapted(kind, changes, settings, method)
    before = logits(model)

    rehearse_export(model, None)
    weights = whole_weights(model, keep=True)
    write_model(Path("merged"), model, ModelOrigin.of(model), weights, None, merge=True)
    verify_export(Path("merged"), model, weights)

    assert_same("merged", model)
    assert torch.equal(logits(model), before)


@pytest.mark.parametrize("settings", [NF4, INT8])
def test_the_check_of_the_logits_tells_a_merge_into_the_original_weights_from_the_trained_model(settings):
    model = adapted("llama", {}, settings, peft.LoraConfig(**SOME))
    model.save_pretrained("adapter")
    original = AutoModelForCausalLM.from_pretrained("base")
    peft.PeftModel.from_pretrained(original, "adapter").merge_and_unload().save_pretrained("other")
    assert "logits differ" in difference_when_loaded(model, whole_weights(model, keep=True), folder=Path("other"))


def test_a_small_update_to_bfloat16_weights_is_merged_in_float32(capsys):
    model = adapted("llama", {}, NF4, peft.LoraConfig(**SOME), dtype=torch.bfloat16)
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data *= 1e-4
    write_model(Path("merged"), model, ModelOrigin.of(model), whole_weights(model, keep=True), None, merge=True)
    wanted = dequantize_4bit(layer.weight.data, layer.weight.quant_state) + layer.get_delta_weight("default")
    assert torch.equal(support.weights("merged")["model.layers.0.self_attn.q_proj.weight"], wanted)


def test_the_layers_compute_in_the_runs_precision_and_those_that_train_in_full_are_not_quantized(settings):
    trainer = hf_clm.train(settings | QLORA, bf16=True, lora_modules_to_save=["down_proj"], max_steps=2)
    layers = quantization.quantized_layers(trainer.model)
    assert len(layers) == 12 and not any("down_proj" in name or "lm_head" in name for name in layers)
    assert {layer.compute_dtype for layer in layers.values()} == {torch.bfloat16}
    name = "model.layers.0.mlp.down_proj.weight"
    assert not torch.equal(support.weights("out")[name], support.weights(settings["model_name_or_path"])[name])
    assert {weight.dtype for weight in support.weights("out").values()} == {torch.float32}


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_same_weights_and_notices_another_quantization(settings):
    settings |= QLORA | {"save_steps": 5, "use_dora": True}
    hf_clm.train(settings)
    hf_clm.train(settings, output_dir="resumed", resume_from_checkpoint="out/checkpoint-5")
    assert support.distance("resumed", "out") == 0
    with pytest.raises(hf_clm.UserError, match="load_in_4bit"):
        hf_clm.train(support.without(settings, "load_in_4bit"))


@pytest.mark.slow
def test_the_best_checkpoint_is_the_final_model_and_eval_scores_each_export_as_it_was_trained(settings):
    worst_is_best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    hf_clm.train(settings | QLORA | worst_is_best, eval_strategy="epoch", save_strategy="epoch")
    first, second = support.logged("out", "eval/loss")[:2]
    scores = scoring.score_and_show("out", ["--use_cpu"], stride=None)["models"]
    assert first > second
    assert {name: each["eval/loss"] for name, each in scores.items()} == pytest.approx(
        {"epoch-1": first, "epoch-2": second, "final": first}, abs=1e-6
    )


@pytest.mark.slow
def test_new_tokens_and_samples(text_settings):
    support.write_jsonl(text_settings["train_file"], [{"text": f"<new> {text}"} for text in support.texts(20)])
    trainer = hf_clm.train(
        text_settings | QLORA, add_tokens=["<new>"], sample_prompts=["<new>"], sample_max_new_tokens=3
    )
    assert_same("out", trainer.model)
    assert len(support.weights("out")["lm_head.weight"]) == len(trainer.processing_class) == 301
    assert support.lines("out", "samples.jsonl")[-1]["prompt"] == "<new>"


@pytest.mark.slow
@pytest.mark.parametrize("backend", [{}, {"deepspeed": support.zero(2)}], ids=["DDP", "ZeRO-2"])
def test_two_processes_train_and_resume_as_one_does(settings, backend):
    settings |= QLORA | {"max_steps": 4, "save_steps": 2}
    hf_clm.train(settings, output_dir="one")
    support.forked(settings | backend, processes=2)
    support.forked(settings | backend | {"output_dir": "resumed", "resume_from_checkpoint": "out/checkpoint-2"}, 2)
    assert support.distance("out", "one") < 1e-5
    assert support.distance("resumed", "out") == 0


@pytest.mark.slow
def test_a_model_that_is_quantized_already_trains_as_one_that_is_quantized_now(settings):
    settings |= QLORA | {"max_steps": 2}
    quantized(settings["model_name_or_path"], NF4 | {"bnb_4bit_compute_dtype": "bfloat16"}).save_pretrained("stored")
    as_an_object = quantized(settings["model_name_or_path"])
    hf_clm.train(settings)

    hf_clm.train(settings, model_name_or_path="stored", output_dir="named")
    hf_clm.train(
        support.without(settings, "load_in_4bit", "model_name_or_path"), model=as_an_object, output_dir="object"
    )

    assert support.distance("named", "out") == support.distance("object", "out") == 0
    assert "quantization_config" not in support.read("named", "config.json")
    for run in ("named", "object"):
        score = scoring.score_and_show(f"{run}/adapter", ["--use_cpu"], stride=None)["eval/loss"]
        assert score == pytest.approx(support.logged(run, "eval/loss")[-1], abs=1e-6)


def test_a_quantized_peft_model_from_python(settings):
    model = adapted("llama", {}, NF4, peft.LoraConfig(**SOME))
    hf_clm.train(support.without(settings, "model_name_or_path"), model=model, max_steps=2)
    assert_same("out", model)


def test_a_quantized_model_whose_config_lacks_a_layer_is_refused_before_step_1():
    model = adapted("llama", {}, NF4, peft.LoraConfig(**SOME))
    model.get_base_model().model.extra = torch.nn.Linear(2, 2)
    with pytest.raises(hf_clm.UserError, match=r"disagree about .*extra"):
        rehearse_export(model, None)


def test_a_method_that_knows_no_quantized_layers_is_refused_before_step_1(settings):
    with pytest.raises(hf_clm.UserError, match="peft cannot put LOHA on quantized layers"):
        hf_clm.train(settings, load_in_4bit=True, peft_config={"peft_type": "LOHA", **SOME})


def test_a_layer_that_came_quantized_cannot_train_in_full(settings, base):
    quantized(base).save_pretrained("stored")
    with pytest.raises(hf_clm.UserError, match="o_proj is to train in full"):
        hf_clm.train(settings | QLORA, model_name_or_path="stored", lora_modules_to_save=["o_proj"])


def test_evaluating_leaves_the_weights_as_they_are_where_bitsandbytes_would_repack_them(settings, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    model = hf_clm.train(settings | QLORA, max_steps=1, fast=False).model
    assert {layer.weight.quant_state.absmax.dtype for layer in quantization.quantized_layers(model).values()} == {
        torch.float32
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora_r": None}, "only adapters can train. Set lora_r"),
        ({"load_in_8bit": True}, "both given"),
        ({"model_name_or_path": None, "model_type": "llama"}, "quantizes a trained model"),
        ({"load_in_4bit": None, "bnb_4bit_quant_type": "fp4"}, "bnb_4bit_quant_type needs load_in_4bit"),
        ({"load_in_4bit": None, "load_in_8bit": True, "use_bnb_nested_quant": True}, "nested_quant needs load_in_4bit"),
        ({"fsdp": True}, "cannot work with fsdp or ZeRO-3"),
        ({"deepspeed": support.zero(3)}, "cannot work with fsdp or ZeRO-3"),
        ({"from_flax": True}, "cannot read Flax"),
        ({"model_name_or_path": "stored", "load_in_4bit": None, "lora_r": None}, "only adapters can train on it"),
        ({"model_name_or_path": "stored", "load_in_4bit": None, "load_in_8bit": True}, "already (4-bit nf4"),
        ({"model_name_or_path": "stored", "bnb_4bit_quant_type": "fp4"}, "Remove bnb_4bit_quant_type"),
        ({"model_name_or_path": "other"}, "quantized already (gptq)"),
        ({"model_name_or_path": "adapter"}, "Give it as adapter_name_or_path"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_load(settings, changes, message):
    for name, stored in {"stored": BitsAndBytesConfig(**NF4).to_dict(), "other": {"quant_method": "gptq"}}.items():
        support.tiny_config("llama", quantization_config=stored).save_pretrained(name)
        save_file({}, f"{name}/model.safetensors")
    peft.LoraConfig(base_model_name_or_path=settings["model_name_or_path"], **SOME).save_pretrained("adapter")
    given = {key: value for key, value in (settings | QLORA | changes).items() if value is not None}
    with pytest.raises(hf_clm.UserError, match=re.escape(message)):
        hf_clm.train(given)
    assert not Path("out").exists()


def test_a_quantized_model_with_an_adapter_of_transformers_own_exports_that(settings, base):
    model = quantized(base)
    model.add_adapter(peft.LoraConfig(**SOME))
    hf_clm.train(support.without(settings, "model_name_or_path"), model=model, max_steps=2)
    assert_same(peft.PeftModel.from_pretrained(quantized(base), "out"), model)


def test_without_adapters_a_quantized_model_is_scored_by_eval_and_not_by_a_trainer(settings, base):
    flags = ["--use_cpu", "--load_in_4bit", "--validation_file", settings["validation_file"]]
    wanted = support.mean_loss(quantized(base), support.id_rows(7, seed=1))
    assert scoring.score_and_show(base, flags, stride=None)["eval/loss"] == pytest.approx(wanted, abs=1e-6)
    with pytest.raises(hf_clm.UserError, match="use `hf-clm eval`"):
        hf_clm.train(settings, load_in_4bit=True, do_eval=True, do_train=False)


def test_a_merge_that_may_not_fit_in_memory_is_warned_of_at_the_start(settings, monkeypatch, capsys):
    monkeypatch.setattr("hf_clm.job.quantized_base._SHARE_OF_MEMORY_FOR_MERGING", 0)
    prepare_job(from_python(settings | QLORA, {}, []))
    assert "last export may run out of memory. Set export_dtype: bfloat16" in capsys.readouterr().err
