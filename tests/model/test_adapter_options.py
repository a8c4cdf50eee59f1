"""The options that make adapters, against plain peft in a plain loop."""

import json
from pathlib import Path

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import set_seed

import hf_clm
from hf_clm.config.settings import from_python
from hf_clm.job.preparing import prepare_job
from tests import support
from tests.model.adapters import assert_exports_agree, assert_same, load, logits, plain_steps, saved_base, short_run

TIED = {"tie_word_embeddings": True}
LORA = {"r": 2, "lora_alpha": 4, "target_modules": "all-linear"}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# The model's type and config, our options beside lora_r, and peft's keys for the same.
CASES = {
    "dora": ("llama", {}, {"use_dora": True}, {"use_dora": True}),
    "rslora": ("llama", {}, {"use_rslora": True}, {"use_rslora": True}),
    "peft's own targets": ("gpt2", {}, {"lora_target_modules": "peft-default"}, {"target_modules": None}),
    "a saved head that was tied": (
        "llama", TIED, {"lora_modules_to_save": "lm_head,norm"}, {"modules_to_save": ["lm_head", "norm"]},
    ),
    "adapted embeddings and head": (
        "llama", TIED,
        {"lora_target_modules": ["embed_tokens", "lm_head", "q_proj"]},
        {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    ),
    "a regex": ("llama", {}, {"lora_target_modules": r".*\.1\..*_proj"}, {"target_modules": r".*\.1\..*_proj"}),
    "experts by their old names": (
        "qwen3_moe", EXPERTS,
        {"lora_target_modules": "gate_proj,up_proj,down_proj"},
        {"target_modules": ["gate_proj", "up_proj", "down_proj"]},
    ),
    "experts by their weights' names": (
        "mixtral", {},
        {"lora_target_modules": "q_proj,gate_up_proj"},
        {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj"]},
    ),
}  # fmt: skip


def by_plain_peft(config):
    model = load("base")
    set_seed(42)
    return plain_steps(get_peft_model(model, config))


@pytest.mark.slow_after_first
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|fan_in_fan_out)")
@pytest.mark.parametrize("name", CASES)
def test_an_option_trains_what_its_key_in_peft_does(name):
    kind, changes, ours, pefts = CASES[name]
    trainer = hf_clm.train(short_run(saved_base(kind, **changes)), lora_r=2, **ours)
    assert_same(trainer.model, logits(by_plain_peft(LoraConfig(**LORA | pefts))))
    assert_exports_agree(trainer.model)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("form", ["object", "mapping", "file"])
def test_peft_config_in_each_form(form):
    keys = {"target_modules": ["k_proj", "down_proj"], "feedforward_modules": ["down_proj"]}
    Path("ia3.yaml").write_text(
        "peft_type: Ia3\ntarget_modules: [down_proj, k_proj]\nfeedforward_modules: [down_proj]\n"
    )
    given = {"object": peft.IA3Config(**keys), "mapping": {"peft_type": "ia3", **keys}, "file": "ia3.yaml"}[form]
    trainer = hf_clm.train(short_run(saved_base("llama")), peft_config=given)

    assert_same(trainer.model, logits(by_plain_peft(peft.IA3Config(**keys))))
    assert_exports_agree(trainer.model)
    assert support.read("out", "run.json")["identity"]["peft_config"] == {
        "peft_type": "IA3", "task_type": "CAUSAL_LM", "target_modules": ["down_proj", "k_proj"],
        "feedforward_modules": ["down_proj"],
    }  # fmt: skip
    if form == "object":
        assert given == peft.IA3Config(**keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
        {"init_lora_weights": "pissa"},
    ],
)
def test_a_lora_config_that_keeps_the_head_tied(keys):
    trainer = hf_clm.train(short_run(saved_base("llama", **TIED)), peft_config=LoraConfig(**LORA | keys))
    assert_same(trainer.model, logits(by_plain_peft(LoraConfig(**LORA | keys))))
    assert_exports_agree(trainer.model)
    assert support.read("out", "config.json")["tie_word_embeddings"]


@pytest.mark.slow
def test_a_method_that_starts_from_the_weights_values():
    trainer = hf_clm.train(short_run(saved_base("llama")), peft_config=peft.ShiraConfig(r=2))
    assert_exports_agree(trainer.model)


@pytest.mark.parametrize(("saved", "warns"), [(None, False), (["norm"], True)])
def test_saved_modules_in_bfloat16_get_the_warning_about_rounding(saved, warns, settings, capsys):
    given = {"lora_r": 2, "lora_modules_to_save": saved, "dtype": "bfloat16", "learning_rate": 1e-4}
    prepare_job(from_python(settings, given, ()))
    assert ("rounds an update" in capsys.readouterr().err) == warns


def test_a_saved_adapters_config_serves_as_peft_config(settings):
    get_peft_model(load(settings["model_name_or_path"]), LoraConfig(**LORA)).save_pretrained("saved")
    skeleton = prepare_job(from_python(settings, {"peft_config": "saved/adapter_config.json"}, ())).model.skeleton
    assert skeleton.get_nb_trainable_parameters()[0] == 2 * 2 * (2 * 64 + 2 * 48 + 3 * 80)


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"use_dora": True}, "use_dora needs lora_r"),
        ({"lora_r": 2, "lora_modules_to_save": ["lm_haed"]}, "no module 'lm_haed'. Did you mean 'lm_head'"),
        ({"lora_r": 2, "lora_modules_to_save": ["layers"]}, "lora_modules_to_save: .*not lists"),
        ({"lora_r": 2, "lora_target_modules": ["q_proj", "vproj"]}, "no layer 'vproj'. It has .*v_proj"),
        ({"lora_r": 2, "lora_target_modules": ["peft-default", "lm_head"]}, "stands alone"),
        ({"lora_r": 2, "lora_target_modules": "*_proj"}, "no regex"),
        ({"lora_r": 2, "lora_target_parameters": ["experts.up"]}, "no parameter 'experts.up'"),
        ({"lora_r": 2, "peft_config": {"peft_type": "lora"}}, "lora_r is given too"),
        ({"peft_config": {}}, "has no peft_type"),
        ({"peft_config": "missing.json"}, "peft_config: missing.json: no such file"),
        ({"peft_config": {"peft_type": "lorra"}}, "Did you mean 'LORA'"),
        ({"peft_config": {"peft_type": "lora", "alpha": 2}}, "no key 'alpha'. Did you mean 'lora_alpha'"),
        ({"peft_config": {"peft_type": "lora", "r": "many"}}, "peft_config does not fit"),
        ({"peft_config": {"peft_type": "lora", "target_modules": ["q_proj", "vproj"]}}, "no layer 'vproj'"),
        ({"peft_config": {"peft_type": "lora", "task_type": "SEQ_CLS"}}, "task_type is SEQ_CLS"),
        ({"peft_config": {"peft_type": "lora", "init_lora_weights": "eva"}}, "needs a pass over data"),
        ({"peft_config": {"peft_type": "lora", "init_lora_weights": "pissa_niter_2"}}, "Use pissa"),
        ({"peft_config": {"peft_type": "trainable_tokens"}}, "no token to train"),
        ({"peft_config": {"peft_type": "prompt_tuning", "num_virtual_tokens": 2}}, "cannot merge PROMPT_TUNING"),
        ({"peft_config": {"peft_type": "xlora", "adapters": {"0": "elsewhere"}}}, "cannot merge XLORA"),
    ],
)
def test_a_mistake_is_refused_before_the_weights_load(given, error, settings):
    with pytest.raises(hf_clm.UserError, match=error):
        prepare_job(from_python(settings, given, ()))


@pytest.mark.parametrize("key", ["peft_config", "adapter_name_or_path", "model_name_or_path"])
def test_no_config_makes_peft_import_a_module(key, settings, monkeypatch):
    Path("planted.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(".")
    get_peft_model(load(settings["model_name_or_path"]), LoraConfig(**LORA)).save_pretrained("saved")
    file = Path("saved/adapter_config.json")
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"megatron_config": {"a": 1}, "megatron_core": "planted"})
    )
    with pytest.raises(hf_clm.UserError, match="megatron_config"):
        hf_clm.train(settings | {key: str(file) if key == "peft_config" else "saved"})
    assert not Path("imported").exists()


def test_a_config_object_with_code_of_the_users_is_refused(settings):
    config = peft.ShiraConfig(target_modules=["q_proj"])
    config.mask_fn = lambda layer, r, **_: torch.ones_like(layer.weight)
    with pytest.raises(hf_clm.UserError, match="get_peft_model"):
        hf_clm.train(settings, peft_config=config)


def test_a_model_that_has_adapters_gets_no_more(settings):
    model = get_peft_model(support.tiny_model("llama"), LoraConfig())
    with pytest.raises(hf_clm.UserError, match="lora_r puts adapters on the model, and this one has some"):
        hf_clm.train(support.without(settings, "model_name_or_path"), model=model, lora_r=2)


def test_a_refused_model_object_stays_as_it_was(settings):
    model = support.tiny_model("llama")
    with pytest.raises(hf_clm.UserError, match="freeze"):
        hf_clm.train(support.without(settings, "model_name_or_path"), model=model, lora_r=2, freeze=["nothing"])
    assert all(value.requires_grad and "lora" not in name for name, value in model.named_parameters())


# Going on with a saved adapter


def saved_adapter(folder="saved", **keys):
    model = get_peft_model(load("base"), LoraConfig(**LORA | keys))
    plain_steps(model, rows=support.id_rows(8, shortest=10, longest=10, seed=1))
    model.save_pretrained(folder)
    return model


def tensors_in(folder):
    return {name: value.shape for name, value in peft.load_peft_weights(folder).items()}


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("kind", "keys"), [("llama", {"use_dora": True, "modules_to_save": ["lm_head"]}), ("mixtral", {})]
)
def test_a_continued_adapter_trains_on_as_it_does_in_peft(kind, keys, capsys):
    run = support.without(short_run(saved_base(kind)), "model_name_or_path")
    start = saved_adapter(**keys)
    trainer = hf_clm.train(run, adapter_name_or_path="saved", lora_r=2, lora_target_modules="all-linear")

    first_loss = support.logged("out", "train/loss")[0]
    assert first_loss == pytest.approx(support.mean_loss(start, support.id_rows(8, 10, 10)[:4]), abs=1e-5)
    assert_same(trainer.model, logits(plain_steps(PeftModel.from_pretrained(load("base"), "saved", is_trainable=True))))
    assert_exports_agree(trainer.model)
    assert tensors_in("out/adapter") == tensors_in("saved")
    assert "continuing saved" in capsys.readouterr().out


@pytest.mark.slow
def test_a_continued_adapter_keeps_the_base_weights_that_it_carries():
    run = short_run(saved_base("llama"))
    saved_adapter()
    hf_clm.train(run, model_name_or_path="saved", lora_r=2, output_dir="first")
    trainer = hf_clm.train(run, adapter_name_or_path="first")
    assert_same(
        trainer.model, logits(plain_steps(PeftModel.from_pretrained(load("base"), "first/adapter", "default", True)))
    )
    assert_exports_agree(trainer.model)


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"lora_r": 4}, "has lora_r 2, and not 4"),
        ({"use_dora": True}, "has use_dora False"),
        ({"lora_target_modules": ["q_proj"]}, "on other layers"),
        ({"peft_config": {"peft_type": "lora"}}, "adapter_name_or_path is given too"),
        ({"adapter_name_or_path": "base"}, "has no adapter_config.json"),
        ({"adapter_name_or_path": "./nowhere"}, "cannot find './nowhere'"),
        ({"model_name_or_path": "shallower"}, "does not fit the model: .*unexpected"),
        ({"model_name_or_path": "wider"}, "does not fit the model: .*size mismatch"),
    ],
)
def test_what_conflicts_with_a_continued_adapter_is_refused(given, error):
    saved_base("llama", folder="shallower", num_hidden_layers=1)
    saved_base("llama", folder="wider", intermediate_size=64)
    run = short_run(saved_base("llama"))
    saved_adapter()
    with pytest.raises(hf_clm.UserError, match=error):
        hf_clm.train(run | {"adapter_name_or_path": "saved"} | given)
