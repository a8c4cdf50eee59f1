"""The best model and the schedule across a resume, also where the metric is the user's own."""

from pathlib import Path

import pytest
from transformers import TrainerCallback

import hf_clm
from tests.callbacks.test_early_stopping import KillAt, Killed
from tests.support import distance, logged

pytestmark = pytest.mark.slow
# The loss falls, so the first evaluation has the highest.
FIRST_IS_BEST = {"eval_steps": 1, "max_steps": 4, "load_best_model_at_end": True, "greater_is_better": True}


@pytest.fixture
def settings(settings):
    """The same steps, in one pass each."""
    return settings | {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 8, "export_epochs": False}


def kill_and_resume(settings, event, step, **objects):
    with pytest.raises(Killed):
        hf_clm.train(settings, callbacks=[KillAt(event, step)], **objects)
    return hf_clm.train(settings, **objects)


@pytest.mark.parametrize(("step", "greater_is_better"), [(6, True), (12, False)], ids=["halfway", "at the end"])
def test_an_evaluation_that_a_resume_makes_up_can_be_the_best(step, greater_is_better, settings):
    class SavesAheadOfTheEvaluation(TrainerCallback):
        def on_step_end(self, _args, state, control, **_):
            control.should_save = state.global_step == step

    settings |= {"load_best_model_at_end": True, "greater_is_better": greater_is_better}
    with pytest.raises(Killed):
        hf_clm.train(settings, callbacks=[SavesAheadOfTheEvaluation, KillAt("on_epoch_end", step)])
    state = hf_clm.train(settings).state
    assert state.best_metric == logged("out", "eval/loss")[step // 6 - 1]
    assert Path(state.best_model_checkpoint).name == f"checkpoint-{step}"
    assert distance("out", f"out/checkpoint-{step}") == 0


def test_an_evaluation_that_a_resume_makes_up_reaches_the_schedule(settings):
    settings |= {
        "eval_strategy": "epoch",
        "save_steps": 6,
        "max_steps": 13,
        "lr_scheduler_type": "reduce_lr_on_plateau",
    }
    settings["lr_scheduler_kwargs"] = {"patience": 0, "threshold": 0.9}
    kill_and_resume(settings, "on_epoch_end", 12)
    assert logged("out", "train/learning_rate")[-2:] == pytest.approx([1e-3, 1e-4])


class ReturnsItsMetric(hf_clm.ClmTrainer):
    def evaluate(self, *arguments, **options):
        return {**super().evaluate(*arguments, **options), "eval_own": 1 / (self.state.global_step + 0.5)}


class LogsItsMetric(hf_clm.ClmTrainer):
    def evaluate(self, *arguments, **options):
        scores = super().evaluate(*arguments, **options)
        self.log({"eval_own": -self.state.global_step})
        return {**scores, "eval_own": -self.state.global_step}


def test_a_resume_keeps_the_best_by_a_metric_that_is_never_logged(settings, capsys):
    settings |= {**FIRST_IS_BEST, "metric_for_best_model": "own"}
    kill_and_resume(settings, "on_step_end", 3, trainer_class=ReturnsItsMetric)
    assert "has changed" not in capsys.readouterr().out
    assert distance("out", "out/checkpoint-1") == 0


def test_early_stopping_goes_by_a_subclasss_metric_if_that_is_logged(settings, capsys):
    settings |= {"eval_steps": 1, "max_steps": 4, "metric_for_best_model": "own", "early_stopping_patience": 1}
    assert hf_clm.train(settings, trainer_class=LogsItsMetric).state.global_step == 2
    assert "is never logged" not in capsys.readouterr().out
    hf_clm.train(settings, trainer_class=ReturnsItsMetric, output_dir="unlogged")
    assert capsys.readouterr().out.count("cannot stop this run, since eval_own is never logged") == 1


@pytest.mark.parametrize(("key", "name"), [("eval/accuracy", "eval/accuracy"), ("rouge/1", "eval/rouge/1")])
def test_a_users_metric_may_have_a_slash_in_its_name(key, name, settings):
    scores = iter([9.0, 8.0, 7.0, 6.0])
    settings |= {**FIRST_IS_BEST, "metric_for_best_model": name}
    trainer = kill_and_resume(settings, "on_step_end", 3, compute_metrics=lambda _: {key: next(scores)})
    assert trainer.state.best_metric == 9 and distance("out", "out/checkpoint-1") == 0


def test_a_callback_that_stops_a_new_run_as_it_begins_gets_one_step_as_on_a_trainer(settings):
    class Stops(TrainerCallback):
        def on_train_begin(self, _args, _state, control, **_):
            control.should_training_stop = True

    assert hf_clm.train(settings, callbacks=[Stops]).state.global_step == 1
