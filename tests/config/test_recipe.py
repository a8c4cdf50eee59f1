"""The arguments remember which keys were given, and the recipe follows from those."""

import copy
import dataclasses
import json
import os
import pickle
import re
import socket
from pathlib import Path

import pytest
import torch
from transformers import Trainer, TrainingArguments

from hf_clm import ClmTrainer, ClmTrainingArguments
from hf_clm.config.given_keys import RECORD
from hf_clm.config.recipe import Compilation, Recipe
from hf_clm.system import console
from tests import support

ROWS = [{"input_ids": row, "labels": row} for row in support.id_rows(10, shortest=6, longest=6)]
TWINS = {
    "replace": dataclasses.replace,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda args: pickle.loads(pickle.dumps(args)),
    "asdict": lambda args: type(args)(**dataclasses.asdict(args)),
}
GIVEN = [
    {},
    {"warmup_steps": 0, "eval_strategy": "no", "save_strategy": "no"},  # what the fields show when nothing is given
    {"recipe": "trainer"},
    {"do_eval": False, "save_steps": -1, "max_grad_norm": -1},
    {"load_best_model_at_end": True, "save_steps": 2},
    {"torch_compile": True, "torch_compile_mode": "max-autotune"},
    {"global_batch_size": 32, "weight_decay": 0.1, "optim": "muon"},
    {"deepspeed": {**support.zero(2), "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 3}}}},
]


def arguments(output_dir="out", **given):
    return ClmTrainingArguments(output_dir, **{"use_cpu": True, **given})


def meaning(args):
    return Recipe.of(args), args.to_dict()


def trained(args, trainer_class=ClmTrainer):
    trainer = trainer_class(support.tiny_model("llama"), args, train_dataset=ROWS, eval_dataset=ROWS[:2])
    trainer.train()
    return trainer


def evaluated_steps(trainer):
    return [log["step"] for log in trainer.state.log_history if "eval_loss" in log]


def checkpoints(folder):
    return sorted(path.name for path in Path(folder).glob("checkpoint-*"))


# Copies


def test_a_default_and_the_same_value_given_differ():
    by_default, given = Recipe.of(arguments()), Recipe.of(arguments(**GIVEN[1]))
    assert arguments().to_dict() == arguments(**GIVEN[1]).to_dict()
    assert (by_default.warmup, by_default.evaluates_each_epoch, by_default.saves_automatically) == (None, True, True)
    assert (given.warmup, given.evaluates_each_epoch, given.saves_automatically) == (0, False, False)


@pytest.mark.parametrize("given", GIVEN, ids=lambda given: "+".join(given))
@pytest.mark.parametrize("way", TWINS)
def test_a_twin_means_the_same(way, given):
    args = arguments(**given)
    twin = TWINS[way](args)
    assert twin == args
    assert meaning(twin) == meaning(args)
    assert meaning(dataclasses.replace(twin)) == meaning(args)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("way", TWINS)
def test_a_twin_trains_evaluates_and_saves_the_same(way):
    args = arguments(per_device_train_batch_size=4, num_train_epochs=2, learning_rate=1e-2)
    twin = TWINS[way](args)
    twin.output_dir = "twin"
    one, other = trained(args), trained(twin)
    assert support.distance(one.model.state_dict(), other.model.state_dict()) == 0
    assert evaluated_steps(one) == evaluated_steps(other) == [2, 4]
    assert checkpoints("out") == checkpoints("twin") == ["checkpoint-2", "checkpoint-4"]
    assert support.distance("out/checkpoint-2", "twin/checkpoint-2") == 0


def test_only_a_pickle_leaves_the_token_out():
    args = arguments(hub_token="hf_secret")
    assert b"hf_secret" not in pickle.dumps(args)
    assert [way for way, twin_of in TWINS.items() if twin_of(args).hub_token is None] == ["pickle"]


# Changes


@pytest.mark.parametrize(
    ("given", "changes"),
    [
        ({}, {"output_dir": "elsewhere"}),
        ({}, {"recipe": "trainer"}),
        ({"recipe": "trainer"}, {"recipe": "onecycle"}),
        ({}, {"lr_scheduler_type": "cosine"}),
        ({}, {"fast": False}),
        ({}, {"eval_steps": 3, "save_steps": 6}),
        ({"eval_steps": 3, "save_steps": 6}, {"eval_steps": None, "save_steps": None}),
        ({}, {"load_best_model_at_end": True}),
        ({"global_batch_size": 32}, {"per_device_train_batch_size": 2}),
        ({"torch_compile": True}, {"torch_compile": False}),
        ({"project": "mine"}, {"project": None}),
        ({"deepspeed": support.zero(1)}, {"deepspeed": None}),
        # Each of these repeats what its field shows already.
        ({}, GIVEN[1]),
        ({}, {"weight_decay": 0.01, "adam_beta1": 0.9}),
    ],
    ids=str,
)
def test_replace_gives_what_the_constructor_would(given, changes):
    args = arguments(**given)
    before = meaning(args)
    assert meaning(dataclasses.replace(args, **changes)) == meaning(arguments(**{**given, **changes})) != before
    assert meaning(args) == before


@pytest.mark.parametrize("way", TWINS)
def test_a_value_assigned_later_counts_as_given(way):
    args = arguments()
    twin = TWINS[way](args)
    for name, value in GIVEN[1].items():
        setattr(twin, name, value)
    assert Recipe.of(twin) == Recipe.of(dataclasses.replace(twin)) == Recipe.of(arguments(**GIVEN[1]))
    assert Recipe.of(args) == Recipe.of(arguments())


def test_trainers_own_setters_count_as_giving():
    args = arguments().set_save(strategy="no").set_evaluate(strategy="no")
    args.torch_compile = True
    recipe = Recipe.of(args)
    assert not recipe.saves_automatically and recipe.evaluation_declined
    assert recipe.compilation == Compilation(wanted=True)


def test_replace_keeps_an_edit_in_place():
    args = arguments()
    args.report_to.append("tensorboard")
    args.accelerator_config.non_blocking = True
    twin = dataclasses.replace(args)
    assert twin.report_to == ["tensorboard"] and twin.accelerator_config.non_blocking


def test_a_subclass_may_add_fields_and_a_post_init():
    @dataclasses.dataclass
    class Distilling(ClmTrainingArguments):
        temperature: float = 1.0

        def __post_init__(self):
            super().__post_init__()
            self.temperature = float(self.temperature)

    twin = dataclasses.replace(Distilling("out", use_cpu=True, temperature=2), output_dir="elsewhere")
    assert twin.temperature == 2.0 and Recipe.of(twin) == Recipe.of(arguments())
    assert RECORD not in repr(twin)


# Showing them


def test_the_record_of_given_keys_is_not_shown():
    args = arguments(hub_token="hf_secret")
    for text in (repr(args), str(args), args.to_json_string(), str(args.to_dict()), str(args.to_sanitized_dict())):
        assert "warmup_steps" in text
        assert RECORD not in text and "hf_secret" not in text
    assert "\nwarmup_steps=0,\n" in repr(args)


@pytest.mark.parametrize("given", GIVEN, ids=lambda given: "+".join(given))
def test_the_fields_come_back_from_json(given):
    args = arguments(**given)
    for text in (args.to_json_string(), json.dumps(dataclasses.asdict(args))):
        assert ClmTrainingArguments(**json.loads(text)).to_dict() == args.to_dict()


# Side effects


@pytest.mark.parametrize("use_cpu", [True, False])
@pytest.mark.parametrize("given", [{}, {"deepspeed": support.zero(1)}, {"deepspeed": support.zero(3)}], ids=str)
def test_making_them_does_no_more_than_making_trainers(given, use_cpu, monkeypatch):
    def no_socket(*_):
        raise AssertionError("a socket was opened")

    stock = TrainingArguments("out", use_cpu=use_cpu, **copy.deepcopy(given))
    stock_attributes = set(vars(stock))
    del stock  # while ZeRO-3's arguments live, transformers partitions every new model
    environment, untouched = dict(os.environ), copy.deepcopy(given)
    monkeypatch.setattr(socket, "socket", no_socket)

    args = arguments(use_cpu=use_cpu, **given)
    Recipe.of(args)
    declared = {field.name for field in dataclasses.fields(args)}
    for made in (args, dataclasses.replace(args)):
        assert set(vars(made)) - declared <= stock_attributes
    assert dict(os.environ) == environment and given == untouched
    assert not torch.distributed.is_initialized() and list(Path().iterdir()) == []


def test_without_a_launcher_a_model_can_be_built_after_arguments_for_zero3():
    args = arguments(deepspeed=support.zero(3))
    assert all(parameter.numel() for parameter in support.tiny_model("llama").parameters())
    assert args.deepspeed_plugin.zero_stage == 3


# Plain TrainingArguments


@pytest.fixture
def notes(capsys):
    """Gives the notes that were printed since it was last called."""

    def read():
        console.forget_notes()
        return re.findall(r"^note: (.*)", capsys.readouterr().out, re.MULTILINE)

    read()
    return read


@pytest.mark.slow
def test_plain_arguments_get_one_line_whose_advice_gives_a_stock_trainers_run(notes):
    given = {"per_device_train_batch_size": 4, "learning_rate": 1e-2, "train_sampling_strategy": "sequential"}
    stock = trained(TrainingArguments("stock", use_cpu=True, **given), Trainer)
    plain = trained(TrainingArguments("plain", use_cpu=True, **given))
    (line,) = notes()
    for default in ("lr_scheduler_type onecycle", "adam_beta2 0.98", "weight_decay 0.01", "dataloader_drop_last true"):
        assert default in line
    assert support.distance(plain.model.state_dict(), stock.model.state_dict()) > 1e-3

    advice = eval("dict" + re.search(r"ClmTrainingArguments(\(.*\))", line)[1])
    advised = trained(arguments("advised", **given, **advice))
    assert notes() == []
    assert support.distance(advised.model.state_dict(), stock.model.state_dict()) < 1e-5
    assert evaluated_steps(advised) == evaluated_steps(stock) != evaluated_steps(plain)
    assert advised.state.logging_steps == stock.state.logging_steps
    assert (advised.args.save_strategy, advised.args.save_steps) == (stock.args.save_strategy, stock.args.save_steps)


def test_the_line_leaves_out_what_plain_arguments_give(notes):
    given = {"lr_scheduler_type": "cosine", "weight_decay": 0.1, "logging_steps": 3, "save_strategy": "epoch"}
    ClmTrainer(support.tiny_model("llama"), TrainingArguments("out", use_cpu=True, **given), train_dataset=ROWS)
    (line,) = notes()
    assert "adam_beta2" in line
    assert [key for key in given if key in line] == [] and "checkpoint" not in line
