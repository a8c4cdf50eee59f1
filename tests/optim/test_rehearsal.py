import importlib.util
import re

import pytest
from transformers.trainer_utils import SchedulerType
from transformers.training_args import OptimizerNames

import hf_clm
from hf_clm import UserError, cli
from hf_clm.config.settings import from_python
from hf_clm.job.preparing import prepare_job
from tests import support
from tests.test_schedule import NEEDED_KWARGS, under


def rehearse(settings, **changes):
    """A job is settled without loading the weights."""
    prepare_job(from_python(settings, changes, []))


@pytest.mark.parametrize("name", ["onecycle", *(kind.value for kind in SchedulerType)])
def test_each_schedule_builds_and_none_swallows_an_unknown_key(name, settings, capsys):
    rehearse(settings, **under(name, **NEEDED_KWARGS.get(name, {})))
    assert "no effect" not in capsys.readouterr().out
    if name in NEEDED_KWARGS:
        with pytest.raises(UserError, match=f"{name} needs lr_scheduler_kwargs, such as"):
            rehearse(settings, lr_scheduler_type=name)
    unknown = under(name, **NEEDED_KWARGS.get(name, {}), cycles=2)
    if name.startswith("constant"):
        rehearse(settings, **unknown)
        assert "lr_scheduler_kwargs: cycles has no effect" in capsys.readouterr().out
    else:
        with pytest.raises(UserError, match="cycles"):
            rehearse(settings, **unknown)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        # Trainer would divide by zero after the last of the 12 steps.
        ({"lr_scheduler_type": "polynomial", "warmup_steps": 12}, "polynomial fails: division by zero"),
        ({"lr_scheduler_type": "polynomial", "learning_rate": 1e-8}, "lr_end .* must be smaller"),
        (under("polynomial", lr_end=-1), "the rate of step 2 of 12 would be -"),
        (under("cosine", num_cycles="two"), "cosine fails .*which takes num_cycles"),
        (under("inverse_sqrt", timescale=0), "inverse_sqrt fails"),
        (under("warmup_stable_decay", num_decay_steps=2, min_lr_ratio="low"), "warmup_stable_decay fails"),
        (under("reduce_lr_on_plateau", patience="long"), "reduce_lr_on_plateau fails"),
        (under("greedy", factor=0), "greedy fails"),
        ({"lr_scheduler_kwargs": "num_cycles=2"}, "lr_scheduler_kwargs must be a mapping"),
        ({"optim": "sgd", "optim_args": "momentum=high"}, "optim sgd, optim_args 'momentum=high': could not convert"),
        ({"optim": "sgd", "optim_args": "nesterov=true"}, "Nesterov momentum requires"),
        ({"optim": "adagrad", "optim_args": "eps=0"}, "epsilon is 0"),
        ({"optim": "muon", "adam_epsilon": 0}, "epsilon is 0"),
        ({"adam_epsilon": 1e-60}, "epsilon is 1e-60"),
    ],
    ids=str,
)
def test_mistakes_are_found_without_the_weights(changes, message, settings):
    with pytest.raises(UserError, match=message):
        rehearse(settings, **changes)


def test_a_schedule_that_reads_its_metric_upside_down_gets_a_warning(settings, capsys):
    rehearse(settings, **under("reduce_lr_on_plateau"), metric_for_best_model="accuracy")
    assert "cuts the rate when accuracy rises" in capsys.readouterr().err
    rehearse(settings, **under("reduce_lr_on_plateau", mode="max"), metric_for_best_model="accuracy")
    assert "cuts the rate when accuracy rises" not in capsys.readouterr().err


def test_check_finds_them_too(settings, capsys):
    file = support.command({**settings, "lr_scheduler_type": "polynomial", "warmup_steps": 12})[-1]
    assert cli.main(["check", file]) == 2
    assert "polynomial fails" in capsys.readouterr().err


def test_each_optimizer_builds_or_names_its_package(settings):
    built = set()
    for name in OptimizerNames:
        try:
            rehearse(settings, optim=name.value, optim_target_modules="all-linear", lr_scheduler_type="linear")
            built.add(name.value)
        except UserError as error:
            module = re.search(r"needs the (\w+) package. Install it with: pip install", str(error))
            assert module and importlib.util.find_spec(module[1]) is None, error
    assert built >= {"adamw_torch", "adafactor", "sgd", "adagrad", "rmsprop", "adamw_torch_8bit"}


def test_optim_args_reach_the_optimizer_as_numbers():
    args = hf_clm.ClmTrainingArguments(optim="adamw_torch_8bit", optim_args="block_size=128", use_cpu=True)
    assert hf_clm.ClmTrainer.get_optimizer_cls_and_kwargs(args)[1]["block_size"] == 128


@pytest.mark.parametrize(
    ("changes", "idle"),
    [
        ({"optim_args": "amsgrad=true"}, ["optim_args: amsgrad"]),
        ({"optim": "muon", "optim_args": "momentum=0.9"}, ["optim_args: momentum"]),
        # Trainer's parameter groups bring their own decay.
        (
            {"optim": "sgd", "optim_args": "momentum=0.9,nesterov=false,weight_decay=0.1"},
            ["adam_epsilon", "optim_args: weight_decay"],
        ),
        ({"optim": "adamw_torch_8bit", "optim_args": "block_size=256,bf16_stochastic_round=false"}, []),
        ({"lr_scheduler_type": "constant", "warmup_steps": 2}, ["warmup_steps"]),
        ({"warmup_steps": 2, "lr_scheduler_kwargs": {"pct_start": 0.5}}, ["lr_scheduler_kwargs: pct_start"]),
        ({"adam_beta1": 0.8, "lr_scheduler_kwargs": {"max_momentum": 0.9}}, ["lr_scheduler_kwargs: max_momentum"]),
    ],
    ids=str,
)
def test_settings_that_nothing_reads_get_a_notice(changes, idle, settings, capsys):
    rehearse(settings, **changes)
    assert re.findall(r"note: (.*) has no effect", capsys.readouterr().out) == idle
