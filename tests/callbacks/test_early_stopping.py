"""early_stopping_patience, against transformers' EarlyStoppingCallback."""

import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainerControl, TrainerState

import hf_clm
from hf_clm.checkpoints import early_stop
from hf_clm.errors import UserError
from tests import support
from tests.support import distance, logged

slow = pytest.mark.slow
# No loss falls by this much, so every evaluation after the first counts.
NEVER_BETTER = {"early_stopping_threshold": 10, "num_train_epochs": 4}


@pytest.fixture
def settings(settings):
    """The same steps, in one pass each."""
    return settings | {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 8, "export_epochs": False}


class Killed(BaseException):
    pass


class KillAt(TrainerCallback):
    """Ends the start as a kill would, at an event of a step."""

    def __init__(self, event, step):
        def kill(_args, state, _control, **_):
            if state.global_step == step:
                raise Killed

        setattr(self, event, kill)


@given(
    scores=st.lists(st.sampled_from([1.0, 1.25, 1.5, 2.0, 3.0, math.nan, math.inf, -math.inf]), max_size=8),
    patience=st.integers(1, 3),
    threshold=st.sampled_from([0.0, 0.25, 0.6]),
    greater_is_better=st.booleans(),
)
def test_the_count_is_that_of_transformers(scores, patience, threshold, greater_is_better):
    args = SimpleNamespace(metric_for_best_model="score", greater_is_better=greater_is_better, save_strategy="no")
    vars(args).update(early_stopping_patience=patience, early_stopping_threshold=threshold)
    state = TrainerState()
    oracle = EarlyStoppingCallback(patience, threshold)
    for step, score in enumerate(scores):
        state.log_history.append({"step": step, "eval_score": score})
        control = TrainerControl()
        oracle.on_evaluate(args, state, control, {"eval_score": score})
        if step > 0:  # Trainer does not call it for eval_on_start.
            Trainer._determine_best_metric(SimpleNamespace(args=args, state=state), {"eval_score": score}, None)
        assert early_stop.is_out_of_patience(args, state) == control.should_training_stop


@slow
@pytest.mark.parametrize(
    ("changes", "threshold"),
    [
        ({"eval_steps": 1, "eval_on_start": True}, 0.02),
        ({"eval_steps": 2, "metric_for_best_model": "accuracy", "load_best_model_at_end": True}, 0.02),
        ({}, 0.3),
    ],
    ids=["loss", "accuracy", "after each epoch"],
)
def test_it_ends_where_transformers_callback_does(changes, threshold, settings):
    settings |= {"learning_rate": 0.1, "num_train_epochs": 12, **changes}
    ours = hf_clm.train(settings, early_stopping_patience=2, early_stopping_threshold=threshold)
    theirs = hf_clm.train(settings, output_dir="theirs", callbacks=[EarlyStoppingCallback(2, threshold)])
    assert ours.state.global_step == theirs.state.global_step < 72
    assert distance("out", "theirs") == 0 and logged("out", "eval/loss") == logged("theirs", "eval/loss")


@slow
def test_a_run_that_it_ends_is_finished_until_it_gets_more_patience(settings, capsys):
    settings |= {**NEVER_BETTER, "eval_steps": 4}
    hf_clm.train(settings, early_stopping_patience=1)
    output = capsys.readouterr().out
    assert "after 1 evaluation in a row without a lower eval/loss, by more than 10" in output
    assert "8 of 24 steps" in output and "eval/loss did not improve by more than 10 in 1 evaluation" in output
    assert support.read("out", "run.json")["status"] == "finished" and Path("out/report.html").exists()
    assert distance("out", "out/checkpoint-8") == 0

    before = support.contents("out")
    hf_clm.train(settings, early_stopping_patience=1)
    assert "nothing to do" in capsys.readouterr().out and support.contents("out") == before

    assert hf_clm.train(settings, early_stopping_patience=3).state.global_step == 16
    output, errors = capsys.readouterr()
    assert "resuming after step 8" in output and "warning" not in errors
    hf_clm.train(settings, early_stopping_patience=2)
    assert "nothing to do" in capsys.readouterr().out

    hf_clm.train(settings)
    assert support.read("out", "run.json")["cause"] is None and "Stopped early" not in capsys.readouterr().out
    hf_clm.train(settings, output_dir="whole")
    assert distance("out", "whole") == 0 and logged("out", "eval/loss") == logged("whole", "eval/loss")


@slow
def test_more_patience_goes_on_from_the_last_step_and_not_from_the_best(settings):
    settings |= {"eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 1}
    hf_clm.train(settings, early_stopping_patience=1)
    assert distance("out", "out/checkpoint-2") == 0  # The loss falls, so the first is the highest.
    hf_clm.train(settings, early_stopping_patience=3)
    hf_clm.train(settings, early_stopping_patience=3, output_dir="whole")
    assert distance("out/checkpoint-8", "whole/checkpoint-8") == 0 and distance("out", "whole") == 0


@slow
def test_without_a_checkpoint_it_stays_finished(settings, capsys):
    settings |= {**NEVER_BETTER, "save_strategy": "no"}
    hf_clm.train(settings, early_stopping_patience=1)
    before = support.contents("out")
    hf_clm.train(settings, early_stopping_patience=2)
    assert "no checkpoint to go on from" in capsys.readouterr().out and support.contents("out") == before


KILLS = {
    "with patience used": ("on_step_end", 14),
    "before the last evaluation": ("on_epoch_end", 18),
    "after it": ("on_evaluate", 18),
    "before the export": ("on_train_end", 18),
}


@slow
def test_it_survives_a_kill(settings):
    settings |= {**NEVER_BETTER, "early_stopping_patience": 2, "eval_strategy": "epoch", "save_steps": 2}
    hf_clm.train(settings, output_dir="whole")
    for run, (event, step) in KILLS.items():
        with pytest.raises(Killed):
            hf_clm.train(settings, output_dir=run, callbacks=[KillAt(event, step)])
        assert hf_clm.train(settings, output_dir=run).state.global_step == 18
        assert distance(run, "whole") == 0 and logged(run, "eval/loss") == logged("whole", "eval/loss")
        assert support.read(run, "run.json")["cause"] == support.read("whole", "run.json")["cause"] is not None


@slow
def test_a_patience_that_is_used_up_on_a_resume_ends_the_run_without_a_step(settings):
    settings |= {**NEVER_BETTER, "eval_steps": 2, "save_steps": 7}
    with pytest.raises(Killed):
        hf_clm.train(settings, callbacks=[KillAt("on_step_end", 8)])
    shutil.copytree("out/checkpoint-7", "seventh")
    assert hf_clm.train(settings, early_stopping_patience=2).state.global_step == 7
    assert distance("out", "seventh") == 0

    hf_clm.train(settings)
    hf_clm.train(settings, output_dir="whole")
    assert distance("out", "whole") == 0 and logged("out", "train/loss") == logged("whole", "train/loss")


@slow
def test_a_branch_starts_its_own_count(settings):
    settings |= {**NEVER_BETTER, "eval_steps": 2, "early_stopping_patience": 2, "eval_on_start": True}
    assert hf_clm.train(settings).state.global_step == 6
    assert hf_clm.train(settings, branch_from="out/checkpoint-6", output_dir="branch").state.global_step == 12


@slow
def test_two_sharded_processes_end_together_and_go_on_together(settings):
    settings |= {**NEVER_BETTER, "eval_steps": 2, "fsdp": True, "per_device_train_batch_size": 4}
    source = """
for patience, step in ((1, 4), (2, 6)):
    assert hf_clm.train(settings, early_stopping_patience=patience).state.global_step == step
"""
    assert support.forked(settings, 2, support.script(source)).count("Stopped early") == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"validation_file": None}, "needs evaluations, and this run has none"),
        ({"eval_strategy": "no"}, "needs evaluations, and this run has none"),
        ({"streaming": True, "max_steps": 4}, "evaluates only at its end. Set eval_steps"),
        ({"do_train": False, "do_eval": True}, "this run only evaluates"),
        ({"metric_for_best_model": "eval/f1"}, "'eval/f1' is never computed"),
    ],
)
def test_a_run_that_it_could_not_watch_is_refused(changes, message, settings):
    with pytest.raises(UserError, match=message):
        hf_clm.train({**settings, **changes}, early_stopping_patience=1)
    assert not Path("out").exists()


def test_settings_that_can_have_no_effect_get_a_note(settings, capsys):
    hf_clm.train(settings, max_steps=2, eval_steps=1, early_stopping_patience=1)
    assert "early_stopping_patience 1 cannot run out in 2 steps" in capsys.readouterr().out
    hf_clm.train(settings, max_steps=2, early_stopping_threshold=0.1)
    assert "early_stopping_threshold has no effect without early_stopping_patience" in capsys.readouterr().out
