"""Each key of `trl sft`, as the installed TRL has them, is mapped, noted or refused by name."""

import dataclasses
import json
import os
from pathlib import Path

import pytest
import yaml

from hf_clm import UserError
from hf_clm.config import args_file, launch, trl_options
from hf_clm.config.arguments import NO_LENGTH_LIMIT
from hf_clm.config.dataset_entries import Entry
from hf_clm.config.layer import kind_of_key
from hf_clm.config.recipe import Recipe
from hf_clm.config.settings import from_command_line, from_python
from tests import support

NEEDED = {"model_name_or_path": "some/model", "dataset_name": "some/data", "use_cpu": True}
TRL = {"recipe": "trl"}
LORA = {"use_peft": True}
ENTRY = {"path": "some/data"}


def read(*parts):
    keys = dict(NEEDED)
    for part in parts:
        keys |= part
    return from_python(keys, {}, [])


@pytest.fixture(scope="module")
def trls_defaults():
    from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments, SFTConfig

    defaults = {}
    for arguments in (ScriptArguments, SFTConfig, ModelConfig, DatasetMixtureConfig):
        for field in dataclasses.fields(arguments):
            defaults[field.name] = field.default_factory() if field.default is dataclasses.MISSING else field.default
    return defaults


# For each key that only TRL has: a value other than its default, the keys beside it, and what it then does.
MAPPED = {
    "max_length": (77, {}, {"max_length": 77, "too_long": "truncate"}),
    "datasets": ([ENTRY], {}, {"datasets": [ENTRY], "dataset_name": None}),
    "test_split_size": (0.25, {"datasets": [ENTRY]}, {"test_split_size": 0.25}),
    "chat_template_path": ("own.jinja", {}, {"chat_template": "own.jinja", "chat_template_path": None}),
    "pad_token": ("<pad>", {}, {"pad_token": "<pad>"}),
    "lora_target_parameters": (["experts.up"], LORA, {"lora_target_parameters": ["experts.up"]}),
    "router_aux_loss_coef": (0.5, {}, {"router_aux_loss_coef": 0.5}),
    "use_peft": (True, {}, {"lora_r": 16}),
    "model_init_kwargs": (
        {"torch_dtype": "bfloat16", "revision": "v2", "attention_dropout": 0.25},
        {"dtype": "float32"},
        {"dtype": "bfloat16", "model_revision": "v2", "config_overrides": {"attention_dropout": 0.25}},
    ),
    "dataset_config": ("small", {}, {"dataset_config_name": "small"}),
    "dataset_streaming": (True, {"streaming": False, "max_steps": 1}, {"streaming": True}),
    "dataset_text_field": ("body", {}, {"text_column": "body"}),
    "dataset_num_proc": (3, {}, {"preprocessing_num_workers": 3}),
    "dataset_kwargs": ({"skip_prepare_dataset": True}, {}, {"packing": False, "max_length": NO_LENGTH_LIMIT}),
    "packing_strategy": ("bfd_split", {"packing": True}, {"packing": "whole", "too_long": "split"}),
    "shuffle_dataset": (True, {"train_sampling_strategy": "sequential"}, {"train_sampling_strategy": "random"}),
}
NOTED = {
    "padding_free": True,
    "pad_to_multiple_of": 64,
    "activation_offloading": True,
    "ignore_bias_buffers": True,
    "bnb_4bit_quant_storage": "bfloat16",
}
REFUSED = {"loss_type": "dft", "truncation_mode": "keep_end", "lora_task_type": "SEQ_CLS"}
TESTED_ON_THEIR_OWN = {"eval_packing", "env"}


@pytest.mark.slow
def test_no_key_of_the_installed_trl_is_unknown(trls_defaults):
    from trl.scripts.utils import DatasetConfig

    assert len(trls_defaults) > 140
    assert [key for key in trls_defaults if kind_of_key(key) == "unknown"] == []
    assert set(trl_options.ONLY_IN_TRL) - set(trls_defaults) == {"env"}
    assert dataclasses.asdict(DatasetConfig("x")) == dataclasses.asdict(Entry("x"))


def test_each_key_that_only_trl_has_is_covered_here():
    assert {*MAPPED, *NOTED, *REFUSED, *TESTED_ON_THEIR_OWN} == set(trl_options.ONLY_IN_TRL)


@pytest.mark.parametrize("recipe", ["trl", "onecycle"])
@pytest.mark.parametrize("key", MAPPED)
def test_a_mapped_key(key, recipe):
    Path("own.jinja").write_text("{{ messages }}")
    value, beside, expected = MAPPED[key]
    settings = read({"recipe": recipe, key: value}, beside)
    assert {name: settings.get(name) for name in expected} == expected


@pytest.mark.parametrize("key", NOTED)
def test_a_key_for_speed_or_memory_gets_a_notice(key):
    [notice] = read(TRL, {key: NOTED[key]}).notices
    assert notice.startswith(f"{key} has no effect: ")


@pytest.mark.parametrize("key", REFUSED)
def test_a_refused_key(key):
    with pytest.raises(UserError, match=f"^{key} {REFUSED[key]} is not supported: .* Remove it"):
        read(TRL, LORA, {key: REFUSED[key]})


@pytest.mark.parametrize(
    "keys",
    [
        {"loss_type": "chunked_nll"},
        {"truncation_mode": "keep_end", "max_length": None},
        {"truncation_mode": "keep_end", "packing": True},
        {"lora_task_type": "SEQ_CLS"},
        {"use_bnb_nested_quant": True},
        {"model_init_kwargs": {"use_kernels": False, "quantization_config": None}},
        {"num_processes": 1, "num_machines": 1},
        {"max_length": 1024, "block_size": 32, "dataset_text_field": "text", "text_column": "body"},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"selective": True}},
    ],
    ids=str,
)
def test_a_value_that_asks_for_nothing_else_is_not_refused(keys):
    assert read(TRL, keys).get("do_train")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["trl", "onecycle"])
def test_no_key_is_refused_at_trls_default(recipe, trls_defaults):
    left_open = {key: value for key, value in trls_defaults.items() if key not in NEEDED}
    for key, value in left_open.items():
        read({"recipe": recipe, "max_length": 1024, key: value})
    settings = read({"recipe": recipe}, left_open)
    assert settings.training_arguments().do_train
    assert not settings.model.trains_adapters


@pytest.mark.slow
def test_the_recipe_has_the_installed_trls_defaults(trls_defaults):
    from trl import SFTConfig

    theirs = SFTConfig(use_cpu=True, disable_tqdm=False).to_dict()  # Its default follows the log level.
    settings = read(TRL, LORA)
    ours = settings.training_arguments().to_dict()
    differing = {key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]}
    changes_no_result = {"activation_checkpointing", "gradient_checkpointing", "logging_nan_inf_filter"}
    assert differing == {*changes_no_result, "do_train", "log_level_replica"}
    for key in ("lora_r", "lora_alpha", "lora_dropout", "max_length", "packing", "dataset_test_split"):
        assert settings.get(key) == trls_defaults[key]
    assert Recipe.of(settings.training_arguments()).unlike_trainer == ()


@pytest.mark.parametrize(
    ("keys", "rank", "notice"),
    [
        ({"use_peft": True, "lora_r": 4}, 4, None),
        ({"use_peft": False, "lora_r": 4, "lora_alpha": 8}, None, "lora_r, lora_alpha have no effect without use_peft"),
        ({"recipe": "trl", "lora_r": 4}, None, "lora_r has no effect without use_peft"),
        ({"lora_r": 4, "max_length": 64}, 4, None),
    ],
    ids=str,
)
def test_use_peft_decides_on_lora(keys, rank, notice):
    settings = read(keys)
    assert settings.model.lora_r == rank
    assert [text[: len(notice or "")] for text in settings.notices] == ([notice] if notice else [])


@pytest.mark.parametrize(
    ("keys", "training", "evaluation"),
    [
        (TRL, (False, "truncate"), (False, "truncate")),
        (TRL | {"packing": True}, ("whole", "truncate"), ("whole", "truncate")),
        (TRL | {"packing": True, "too_long": "drop", "eval_packing": False}, ("whole", "drop"), (False, "drop")),
        (
            TRL | {"packing": True, "packing_strategy": "wrapped", "eval_packing": False},
            (True, "split"),
            (False, "truncate"),
        ),
        (TRL | {"eval_packing": True, "packing_strategy": "bfd_split"}, (False, "truncate"), ("whole", "split")),
        ({"packing": True, "max_length": 64}, (True, None), (True, None)),
        ({"packing": True, "max_length": 64, "eval_packing": False}, (True, None), (False, "truncate")),
        ({"max_length": None}, (None, None), (None, None)),
    ],
    ids=str,
)
def test_packing_and_long_rows(keys, training, evaluation):
    data = read(keys).data
    assert (data.packing, data.too_long) == training
    assert (data.for_evaluation().packing, data.for_evaluation().too_long) == evaluation


@pytest.mark.parametrize(
    ("keys", "is_evaluated"),
    [
        ({}, False),
        ({"do_eval": True, "eval_steps": 5}, False),
        ({"eval_strategy": "epoch", "do_train": False, "do_eval": True}, True),
        ({"validation_split_percentage": 5}, True),
    ],
    ids=str,
)
def test_the_recipe_always_trains_and_evaluates_only_when_asked(keys, is_evaluated):
    args = read(TRL, keys).training_arguments()
    assert args.do_train
    assert Recipe.of(args).evaluation_declined != is_evaluated


def test_without_the_recipe_saved_arguments_with_do_eval_say_that_they_do_not_train():
    settings = read({"max_length": 1024, "do_train": False, "do_eval": True})
    assert not settings.training_arguments().do_train
    assert "only evaluates" in settings.notices[0]


def test_the_eval_command_does_not_train_under_the_recipe():
    settings = from_command_line([], defaults={**NEEDED, **TRL, "do_train": False, "do_eval": True})
    assert not settings.training_arguments().do_train


@pytest.mark.parametrize("flag", [["--config", "sft.yaml"], ["--config=sft.yaml"]], ids=str)
def test_a_command_line_of_trls(flag):
    Path("sft.yaml").write_text(yaml.safe_dump({**NEEDED, "max_length": 512, "dataset_num_proc": 2}))
    words = "--use_peft --lora_target_modules q_proj v_proj --block_size 64 --max_seq_length None --no_packing"
    settings = from_command_line([*flag, *words.split(), "--recipe", "trl"])
    assert settings.model.lora_target_modules == ["q_proj", "v_proj"]
    assert (settings.data.block_size, settings.data.max_length, settings.data.packing) == (64, None, False)


def test_the_config_flag_alone_shows_that_a_file_is_trls():
    Path("sft.yaml").write_text(yaml.safe_dump(NEEDED))
    assert from_command_line(["--config", "sft.yaml"]).written_for_trl
    assert not from_command_line(["sft.yaml"]).written_for_trl


def test_env_sets_nothing_and_shows_no_value(monkeypatch):
    env = {"env": {"SOME_SECRET": "hunter2", "SOME_SWITCH": True}}
    with pytest.raises(UserError, match="Set SOME_SECRET, SOME_SWITCH to the same in the shell") as raised:
        read(env)
    assert "hunter2" not in str(raised.value)
    assert "SOME_SECRET" not in os.environ

    monkeypatch.setenv("SOME_SECRET", "hunter2")
    monkeypatch.setenv("SOME_SWITCH", "true")
    settings = read(env, {"model_init_kwargs": {"token": "hunter2"}})
    assert settings.model.token == "hunter2"
    assert "hunter2" not in json.dumps(args_file.record(settings.given, settings.training_arguments()))


def test_only_report_to_turns_wandb_on_under_the_recipe():
    in_env = {"env": {"WANDB_PROJECT": "chat"}}
    args = read(TRL, in_env, {"report_to": "wandb"}).training_arguments()
    assert (args.report_to, args.project) == (["wandb"], "chat")
    for keys in (in_env, {"project": "chat"}):
        settings = read(TRL, keys)
        assert settings.training_arguments().report_to == []
        assert "report_to" in settings.notices[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_length": 64, "block_size": 32}, "max_length and block_size are one setting"),
        ({"chat_template_path": "some/model", "chat_template": "chatml"}, "both name the template"),
        ({"load_in_4bit": True}, "Set use_peft: true"),
        ({"model_init_kwargs": {"quantization_config": {"load_in_4bit": True}}}, "quantization_config is not supp"),
        ({"model_init_kwargs": {"use_kernels": True}}, "use_kernels is not supported"),
        ({"model_init_kwargs": {"dtype": "int8"}}, "model_init_kwargs: dtype must be one of"),
        ({"num_processes": 4}, "num_processes is for a launcher.*torchrun --nproc_per_node N"),
        ({"accelerate_config": "zero2"}, "accelerate_config is for a launcher"),
        ({"env": "A=1"}, "env must be a mapping"),
        ({"datasets": ["some/data"]}, "entry 1 must be a mapping with a path"),
        ({"datasets": [ENTRY, ENTRY | {"splt": "x"}]}, "entry 2: unknown key 'splt'. Did you mean 'split'"),
        ({"datasets": [ENTRY, ENTRY | {"fraction": 1}]}, "some entries have a fraction"),
        ({"datasets": [ENTRY | {"fraction": -1}]}, "fraction must be a number"),
        ({"datasets": [ENTRY | {"columns": "text"}]}, "columns must be a list"),
        ({"datasets": [{"path": "pandas", "data_files": "rows.pkl"}]}, "can run code"),
        ({"datasets": [ENTRY], "test_split_size": 2.5}, "whole number of rows"),
        ({"datasets": [ENTRY], "test_split_size": 2, "streaming": True, "max_steps": 1}, "needs the number of rows"),
    ],
    ids=str,
)
def test_mistakes(keys, message):
    with pytest.raises(UserError, match=message) as raised:
        read(TRL, keys)
    assert "\n" not in str(raised.value)


def test_a_launchers_key_may_say_what_was_launched():
    with launch.planning_for(4):
        assert read({"nproc_per_node": 4}).given == NEEDED


@pytest.mark.parametrize(
    "keys",
    [TRL | LORA | {"packing": True}, TRL | {"max_length": None, "lora_r": 4}, {"dataset_config": "small"}],
    ids=str,
)
def test_args_json_repeats_the_run_and_keeps_the_defaults_apart(keys):
    settings = read(keys)
    recorded = args_file.record(settings.given, settings.training_arguments())
    Path("args.json").write_text(json.dumps(recorded))
    again = from_command_line(["args.json"])
    assert again.given == NEEDED | keys
    assert again.in_effect == settings.in_effect


def test_args_json_shows_the_recipes_defaults():
    settings = read(TRL, LORA)
    defaults = args_file.record(settings.given, settings.training_arguments())["_defaults"]
    assert (defaults["lora_r"], defaults["max_length"], defaults["learning_rate"]) == (16, 1024, 2e-5)


@pytest.mark.parametrize(
    "file", sorted((support.ROOT / "tests/release").rglob("args.json")), ids=lambda path: path.parent.parent.name
)
def test_the_args_json_of_a_release_is_not_taken_for_trls(file, monkeypatch):
    monkeypatch.setattr("hf_clm.config.sources.missing_paths", lambda *_: [])
    settings = from_command_line([str(file)])
    assert settings.in_effect == settings.given
    assert not settings.written_for_trl
