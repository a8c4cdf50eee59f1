"""The keys that a run's identity has only where they are set."""

import json
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model

import hf_clm
from hf_clm.checkpoints import identity
from hf_clm.config.recipe import Recipe
from hf_clm.config.settings import from_python
from tests import support


def identity_of(**given):
    settings = from_python({"model_name_or_path": "base", "train_file": "rows.jsonl", "use_cpu": True}, given, ())
    args = settings.training_arguments()
    return identity.as_json(identity.of_settings(settings, args, Recipe.of(args)))


@pytest.fixture(autouse=True)
def _rows():
    support.write_jsonl("rows.jsonl", support.id_rows(8))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("use_rslora", True),
        ("lora_modules_to_save", ["norm"]),
        ("load_in_4bit", True),
        ("load_in_8bit", True),
        ("add_tokens", ["<a>"]),
        ("eos_token", "<a>"),
        ("freeze", ["norm"]),
        ("embedding_learning_rate", 0.0),
    ],
)
def test_adding_or_removing_a_key_makes_another_run(key, value):
    without, with_it = identity_of(lora_r=2), identity_of(lora_r=2, **{key: value})
    assert key not in without
    assert identity.differences(without, with_it) == {key: f"{key} was not set and is now {json.dumps(value)}"}
    assert list(identity.differences(with_it, without)) == [key]


def test_a_default_that_is_spelled_out_makes_none():
    assert identity_of(lora_r=2, use_dora=False, freeze=[]) == identity_of(lora_r=2)


def test_peft_config_counts_by_its_content():
    Path("lora.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["b", "a"]}')
    keys = {"peft_type": "lora", "r": 4, "target_modules": ["a", "b"]}
    assert identity_of(peft_config="lora.json") == identity_of(peft_config=keys)
    assert identity.differences(identity_of(peft_config=keys), identity_of(peft_config=keys | {"use_dora": True}))


def test_a_continued_adapter_counts_by_its_content():
    for folder, seed in (("one", 0), ("other", 1)):
        get_peft_model(support.tiny_model("llama", seed), LoraConfig()).save_pretrained(folder)
    before = identity_of(adapter_name_or_path="one")
    Path("one").rename("moved")
    assert identity_of(adapter_name_or_path="moved") == before
    assert identity.differences(before, identity_of(adapter_name_or_path="other"))


def test_a_resume_without_freeze_is_refused(settings):
    hf_clm.train(settings, max_steps=1, freeze=["norm"])
    with pytest.raises(hf_clm.UserError, match=r'freeze was \["norm"\] and is now not set'):
        hf_clm.train(settings, max_steps=2)
