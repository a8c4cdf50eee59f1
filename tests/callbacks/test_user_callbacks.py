import signal

import pytest
from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_callback import ExportableState

import hf_clm
from tests import support
from tests.callbacks.test_stop_signal import Send

# No evaluation after the first improves by this much, so the third ends the run.
IMPATIENT = {"early_stopping_patience": 2, "early_stopping_threshold": 10.0}


def evaluated_steps(folder):
    return [line["optimizer_step"] for line in support.lines(folder) if "eval/loss" in line]


@pytest.mark.slow
def test_early_stopping_counts_our_evaluations_across_a_resume(settings):
    settings |= {"global_batch_size": 24, "per_device_train_batch_size": 24, "num_train_epochs": 9}
    hf_clm.train(settings, output_dir="straight", callbacks=[EarlyStoppingCallback(**IMPATIENT)])
    with pytest.raises(SystemExit):
        hf_clm.train(settings, callbacks=[EarlyStoppingCallback(**IMPATIENT), Send(5, signal.SIGTERM)])
    trainer = hf_clm.train(settings, callbacks=[EarlyStoppingCallback(**IMPATIENT)])
    assert evaluated_steps("out") == evaluated_steps("straight") == [2, 4, 6]
    assert trainer.state.global_step == 6
    assert support.distance("out", "straight") == 0


def test_early_stopping_that_is_added_later_keeps_eval_delay_in_epochs():
    rows = [{"input_ids": row} for row in support.id_rows(16)]
    args = hf_clm.ClmTrainingArguments("out", num_train_epochs=9, eval_delay=2, export_epochs=False)
    trainer = hf_clm.ClmTrainer(support.tiny_model("llama"), args, train_dataset=rows, eval_dataset=rows)
    trainer.add_callback(EarlyStoppingCallback(**IMPATIENT))
    trainer.train()
    assert evaluated_steps("out") == [4, 6, 8]


@pytest.mark.parametrize(
    ("given", "message"),
    [({"validation_file": None}, "needs evaluations"), ({"streaming": True, "max_steps": 2}, "Set eval_steps")],
    ids=["no data", "stream"],
)
def test_early_stopping_that_cannot_work_is_refused(given, message, settings):
    with pytest.raises(hf_clm.UserError, match=message):
        hf_clm.train({**settings, **given}, callbacks=[EarlyStoppingCallback()])


class Counter(TrainerCallback, ExportableState):
    def __init__(self, by):
        self.by = by
        self.total = 0

    def on_step_end(self, args, state, control, **kwargs):
        self.total += self.by

    def state(self):
        return {"args": {"by": self.by}, "attributes": {"total": self.total}}


class CounterWithItsOwnForm(Counter):
    def state(self):
        return {"both": [self.by, self.total]}

    @classmethod
    def from_state(cls, state):
        by, total = state["both"]
        counter = cls(by)
        counter.total = total
        return counter


def test_stateful_callbacks_go_on_in_the_users_own_objects(settings):
    hf_clm.train(settings, max_steps=2, callbacks=[Counter(1), Counter(10), CounterWithItsOwnForm(3)])
    counters = [Counter(1), Counter(100), CounterWithItsOwnForm(3)]
    hf_clm.train(settings, max_steps=3, callbacks=counters)
    assert [counter.total for counter in counters] == [3, 120, 9]
