import importlib.util
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer
from transformers.trainer_utils import SchedulerType
from transformers.training_args import OptimizerNames

import hf_clm
from hf_clm import UserError, cli, schedule
from hf_clm.config.settings import from_python
from hf_clm.job.preparing import prepare_job
from tests import support
from tests.support import logged

NEEDED = {
    "warmup_stable_decay": {"num_decay_steps": "3"},
    "cosine_with_min_lr": {"min_lr": 1e-5},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1},
}


@pytest.fixture
def rehearse(settings):
    """A Job loads no weights."""
    return lambda **changes: prepare_job(from_python(settings, changes, []))


def under(name, **shape):
    return {"lr_scheduler_type": name, "lr_scheduler_kwargs": shape}


@pytest.mark.parametrize("name", ["onecycle", *(kind.value for kind in SchedulerType)])
def test_each_schedule_builds_and_none_swallows_an_unknown_key(name, rehearse, capsys):
    rehearse(**under(name, **NEEDED.get(name, {})))
    assert "no effect" not in capsys.readouterr().out
    if name in NEEDED:
        with pytest.raises(UserError, match=f"{name} needs lr_scheduler_kwargs, such as"):
            rehearse(lr_scheduler_type=name)
    unknown = under(name, **NEEDED.get(name, {}), cycles=2)
    if name.startswith("constant"):
        rehearse(**unknown)
        assert "lr_scheduler_kwargs: cycles has no effect" in capsys.readouterr().out
    else:
        with pytest.raises(UserError, match="cycles"):
            rehearse(**unknown)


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
def test_mistakes_are_found_without_the_weights(changes, message, rehearse):
    with pytest.raises(UserError, match=message):
        rehearse(**changes)


def test_a_schedule_that_reads_its_metric_upside_down_gets_a_warning(rehearse, capsys):
    for shape in ({}, {"mode": "max"}):
        rehearse(**under("reduce_lr_on_plateau", **shape), metric_for_best_model="accuracy")
        assert ("cuts the rate when accuracy rises" in capsys.readouterr().err) == (not shape)


def test_check_finds_them_too(settings, capsys):
    file = support.command({**settings, "lr_scheduler_type": "polynomial", "warmup_steps": 12})[-1]
    assert cli.main(["check", file]) == 2
    assert "polynomial fails" in capsys.readouterr().err


def test_each_optimizer_builds_or_names_its_package(rehearse):
    built = set()
    for name in OptimizerNames:
        try:
            rehearse(optim=name.value, optim_target_modules="all-linear", lr_scheduler_type="linear")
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
def test_settings_that_nothing_reads_get_a_notice(changes, idle, rehearse, capsys):
    rehearse(**changes)
    assert re.findall(r"note: (.*) has no effect", capsys.readouterr().out) == idle


@pytest.mark.parametrize("name", ["reduce_lr_on_plateau", "greedy"])
def test_a_new_rate_on_resume_keeps_the_cuts_made_so_far(name, settings):
    # With this threshold no evaluation counts as better, and under greedy's mode each counts as worse.
    shape = {"threshold": 0.99} if name != "greedy" else {"mode": "max", "min_lr": 0}
    settings |= {**under(name, factor=0.5, patience=0, **shape), "max_steps": 4, "save_steps": 1}
    hf_clm.train(settings)
    last = logged("out", "train/learning_rate")[-1]
    assert last < 1e-3
    hf_clm.train(settings, output_dir="branch", resume_from_checkpoint="out/checkpoint-3", learning_rate=3e-3)
    assert logged("branch", "train/learning_rate")[-1] == pytest.approx(3 * last)


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("name", [kind.value for kind in SchedulerType])
def test_each_restored_schedule_goes_on_as_one_begun_at_the_new_rate(name):
    from transformers import get_scheduler

    def started(rate):
        optimizer = torch.optim.AdamW([torch.zeros(1)], lr=rate)
        shape = {"greedy": {"min_lr": 0, "patience": 0}, "warmup_stable_decay": {"num_decay_steps": 8}}
        return optimizer, get_scheduler(name, optimizer, 2, 12, shape.get(name) or NEEDED.get(name))

    def rates(optimizer, scheduler, steps):
        for step in steps:
            yield optimizer.param_groups[0]["lr"]
            scheduler.step(step) if isinstance(scheduler, schedule.FOLLOW_SCORES) else scheduler.step()

    old, restored = started(1e-3), started(5e-3)
    list(rates(*old, range(6)))
    for part, stored in zip(restored, old, strict=True):
        part.load_state_dict(stored.state_dict())
    schedule.restart(restored[1], 5e-3, 1e-3)
    assert list(rates(*restored, range(6, 12))) == pytest.approx(list(rates(*started(5e-3), range(12)))[6:])


def test_the_schedule_reaches_a_layer_wise_optimizer(base):
    """As Trainer builds GaLore's and APOLLO's: each parameter steps in a hook, under an optimizer that does nothing."""
    model, seen = AutoModelForCausalLM.from_pretrained(base), []
    own = {weight: torch.optim.SGD([weight], lr=1e-3) for weight in model.parameters()}
    first = next(iter(own))
    first.register_post_accumulate_grad_hook(lambda _: seen.append(own[first].param_groups[0]["lr"]))
    args = hf_clm.ClmTrainingArguments(
        output_dir="out", max_steps=4, lr_scheduler_type="linear", save_strategy="no", fast=False, use_cpu=True
    )
    rows = [{"input_ids": row} for row in support.id_rows(40)]
    holder = LayerWiseDummyOptimizer(own, lr=1e-3)
    hf_clm.ClmTrainer(model, args, train_dataset=rows, optimizers=(holder, None)).train()
    assert seen == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])


class Noise(TrainerCallback):
    """The largest noise on the embeddings in each pass."""

    def __init__(self):
        self.largest = []

    def on_train_begin(self, args, state, control, model, **_):
        def measure(module, inputs, output):
            if module.training:
                self.largest.append(float((output - module.weight[inputs[0]]).detach().abs().max()))

        model.get_input_embeddings().register_forward_hook(measure)


def test_neftune_is_as_strong_as_a_stock_trainers(base):
    rows = support.id_rows(16, 8, 60)
    shared = {
        "neftune_noise_alpha": 5, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2,
        "num_train_epochs": 1, "train_sampling_strategy": "sequential", "use_cpu": True,
    }  # fmt: skip
    theirs, ours = Noise(), Noise()

    def pad(samples):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in samples], batch_first=True)
        return {"input_ids": ids, "labels": ids}

    model, samples = AutoModelForCausalLM.from_pretrained(base), [{"input_ids": row} for row in rows]
    Trainer(model, TrainingArguments("stock", **shared), pad, samples, callbacks=[theirs]).train()
    trainer = hf_clm.train(shared, model=base, train_file=support.write_jsonl("rows.jsonl", rows), callbacks=[ours])
    assert "no padding" in trainer.tuning.labels and len(ours.largest) == 4
    assert ours.largest == pytest.approx(theirs.largest, rel=0.005)


@pytest.mark.parametrize(
    ("changes", "warns"),
    [
        ({"dtype": "bfloat16"}, True),
        ({"dtype": "auto"}, True),
        ({"dtype": "bfloat16", "learning_rate": 1e-3}, False),
        ({"dtype": "bfloat16", "lora_r": 2}, False),
        ({"dtype": "bfloat16", "optim": "adamw_torch_8bit", "optim_args": "bf16_stochastic_round=True"}, False),
        ({"bf16": True}, False),
    ],
    ids=str,
)
def test_bfloat16_weights_at_a_fine_tuning_rate(changes, warns, rehearse, base, capsys):
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained("half")
    rehearse(**{"model_name_or_path": str(Path("half")), "learning_rate": 2e-5, **changes})
    stated = re.search(r"larger than ([\d.]+)\. Those will never change.*bf16: true", capsys.readouterr().err)
    assert bool(stated) == warns
    if warns:
        weights = torch.linspace(1e-4, 1, 10**5).bfloat16()
        moves = (weights.float() - 2e-5).bfloat16() != weights
        assert float(weights[moves].max()) == pytest.approx(float(stated[1]), rel=0.01)
