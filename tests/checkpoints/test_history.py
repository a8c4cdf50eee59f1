"""A long run's older logs lie beside its checkpoints. The limits are lowered, so that a dozen steps are a long run."""

import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainerState, TrainingArguments

import hf_clm
from hf_clm.callbacks.spike_guard import Spike
from hf_clm.checkpoints import early_stop, history
from hf_clm.checkpoints.history import History
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.checkpoints.state import run_state
from hf_clm.errors import UserError
from tests import support
from tests.checkpoints.test_resume import killed
from tests.support import distance, logged, read

slow = pytest.mark.slow
LOW_LIMITS = {"_MOST_VALUES": 15, "_MOST_VALUES_LATER": 15, "_MOST_SKIPPED_STEPS": 3}
LOW_LIMITS |= {"_LAST_LOGS_KEPT": 2, "_LAST_EVALUATIONS_KEPT": 1}


@pytest.fixture
def low_limits(monkeypatch):
    for name, value in LOW_LIMITS.items():
        monkeypatch.setattr(history, name, value)


@pytest.fixture
def settings(settings):
    quick = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 8, "export_epochs": False}
    return settings | quick | {"save_steps": 4, "eval_steps": 2}


def arguments(**changes):
    defaults = {"metric_for_best_model": None, "greater_is_better": None, "early_stopping_patience": None}
    return SimpleNamespace(**{**defaults, "early_stopping_threshold": 0.0, "should_save": True, **changes})


def saved(writer, logs, **stored):
    """Trainer's state as it loads it from a checkpoint with these logs."""
    whole = {"global_step": len(logs), "log_history": list(logs), "stateful_callbacks": {"hf_clm": stored}}
    return TrainerState(**json.loads(json.dumps(writer.shortened(whole))))


def restored(state, run="out", into="out"):
    History(RunFolder(Path(into)), arguments()).restore(state, Path(run, "checkpoint-1"))
    return state


def made_up_logs(count):
    return [{"step": step, "eval_loss" if step % 3 else "loss": 1 / step} for step in range(1, count + 1)]


def without_timings(logs):
    """As text, since an omitted step's loss is NaN."""
    return [{key: str(log[key]) for key in ("step", "loss", "eval_loss") if key in log} for log in logs]


def test_neither_a_checkpoint_nor_what_a_save_writes_grows_with_the_logs():
    logs = made_up_logs(20_000)
    writer = History(RunFolder(Path("out")), arguments())
    for count in [*range(600, 1_000, 20), *range(1_000, 20_001, 1_000)]:
        state = saved(writer, logs[:count], skipped_steps=list(range(count // 10)))
        assert len(state.log_history) < 50 and len(run_state(state)["skipped_steps"]) <= 1_000
    files = [read("out/log_history", path.name) for path in Path("out/log_history").iterdir()]
    assert sum(len(file["logs"]) for file in files) <= len(logs)  # None was written twice.
    assert restored(state).log_history == logs
    assert run_state(state) == {"skipped_steps": list(range(2_000))}


def test_a_short_runs_checkpoint_holds_all_its_logs():
    logs = [{"step": step, **dict.fromkeys("abcdefghi", 0.5)} for step in range(100)]
    state = saved(History(RunFolder(Path("out")), arguments()), logs)
    assert state.log_history == logs and run_state(state) == {}
    assert not Path("out").exists()


@pytest.mark.parametrize("harm, word", [(Path.unlink, "missing"), (lambda path: path.write_text("{}"), "damaged")])
def test_what_comes_after_a_lost_file_is_kept(harm, word, low_limits, capsys):
    logs = made_up_logs(32)
    writer = History(RunFolder(Path("out")), arguments())
    saved(writer, logs[:12])
    (first,) = Path("out/log_history").iterdir()
    state = saved(writer, logs)
    harm(first)
    assert restored(state).log_history == logs[10:]
    assert f"{first} is {word}, so the history lacks 10 of the older logs" in capsys.readouterr().err


def test_a_file_of_a_later_format_is_refused(low_limits):
    state = saved(History(RunFolder(Path("out")), arguments()), made_up_logs(20))
    name = f"20-{xxhash.xxh3_128_hexdigest(content := json.dumps({'format_version': 2}).encode())}.json"
    Path("out/log_history", name).write_bytes(content)
    run_state(state)["history"]["last_file"] = name
    with pytest.raises(UserError, match="newer hf-clm"):
        restored(state)


def test_a_history_that_a_callback_has_cut_or_whose_files_are_gone_is_stored_anew(low_limits):
    logs = made_up_logs(60)
    writer = History(RunFolder(Path("out")), arguments())
    saved(writer, logs[:20])
    assert restored(saved(writer, logs[5:40])).log_history == logs[5:40]
    shutil.rmtree("out/log_history")
    assert restored(saved(writer, logs[5:])).log_history == logs[5:]


@given(
    scores=st.lists(st.sampled_from([1.0, 1.25, 1.5, 2.0, 3.0, math.nan, math.inf]), min_size=4, max_size=14),
    patience=st.integers(1, 4),
    threshold=st.sampled_from([0.0, 0.3]),
    greater_is_better=st.booleans(),
)
def test_the_evaluations_that_a_checkpoint_keeps_decide_early_stopping_as_all_would(
    scores, patience, threshold, greater_is_better
):
    args = arguments(metric_for_best_model="score", greater_is_better=greater_is_better)
    vars(args).update(early_stopping_patience=patience, early_stopping_threshold=threshold)
    logs = [{"step": step, "eval_score": score} for step, score in enumerate(scores)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(history, "_LAST_EVALUATIONS_KEPT", 1)
        kept = []
        for moved, log in enumerate(logs, start=1):
            kept = history._evaluations_to_keep([*kept, log], args, first_step=0)
            assert len(kept) <= patience + 1
            for end in range(moved, len(logs) + 1):
                alone, whole = TrainerState(log_history=kept + logs[moved:end]), TrainerState(log_history=logs[:end])
                assert early_stop.is_out_of_patience(args, alone) == early_stop.is_out_of_patience(args, whole)


@slow
def test_a_run_keeps_its_whole_history_wherever_it_goes_on(settings, low_limits, capsys):
    settings["load_best_model_at_end"] = True
    expected = without_timings(hf_clm.train(settings, output_dir="whole").state.log_history)
    killed(settings, 10)
    assert len(read("out/checkpoint-8", "trainer_state.json")["log_history"]) < 6
    shutil.copytree("out/checkpoint-8", "alone/checkpoint-8")
    Path("out").rename("moved")

    hf_clm.train(settings, output_dir="other", resume_from_checkpoint="moved/checkpoint-8")
    trainer = hf_clm.train(settings, output_dir="moved")
    assert without_timings(trainer.state.log_history) == expected
    for run in ("moved", "other"):
        final = read(run, "trainer_state.json")
        assert without_timings(final["log_history"]) == expected
        assert "history" not in final["stateful_callbacks"]["hf_clm"]
        assert logged(run, "train/loss") == logged("whole", "train/loss")
        assert distance(run, "whole") == 0

    hf_clm.train(settings, output_dir="moved", resume_from_checkpoint=False, overwrite_output_dir=True, max_steps=1)
    assert not Path("moved/log_history").exists()
    longer = hf_clm.train(settings, output_dir="other", num_train_epochs=3)  # It needs nothing of the first folder.
    assert [log["step"] for log in longer.state.log_history if "loss" in log] == list(range(1, 19))
    assert "lacks" not in capsys.readouterr().err

    hf_clm.train(settings, output_dir="lone", resume_from_checkpoint="alone/checkpoint-8")
    assert distance("lone", "whole") == 0
    assert "is missing, so the history lacks 8 of the older logs" in capsys.readouterr().err


@slow
def test_a_checkpoint_alone_stops_early_at_the_same_step(settings, low_limits):
    settings |= {"early_stopping_patience": 9, "early_stopping_threshold": 10, "eval_steps": 1}
    assert hf_clm.train(settings).state.global_step == 10
    shutil.copytree("out/checkpoint-8", "alone/checkpoint-8")
    shutil.rmtree("out")
    assert hf_clm.train(settings, resume_from_checkpoint="alone/checkpoint-8").state.global_step == 10


class SpikeAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            self.step = None
            raise Spike(state.global_step - 2, "a spike")


@slow
def test_a_rollback_leaves_each_step_in_the_history_once(settings, low_limits):
    trainer = hf_clm.train(settings, spike_guard="rollback", callbacks=[SpikeAt(10)])
    assert read("out", "run.json")["rolled_back"]
    assert [log["step"] for log in trainer.state.log_history if "loss" in log] == list(range(1, 13))
    last = TrainerState.load_from_json("out/checkpoint-12/trainer_state.json")
    assert without_timings(restored(last).log_history) == without_timings(trainer.state.log_history[:-1])


@slow
def test_a_branch_and_a_stock_trainer_need_none_of_the_files(settings, low_limits, base, capsys):
    settings["recipe"] = "trainer"  # A stock Trainer needs its own groups of parameters.
    hf_clm.train(settings, output_dir="trunk")
    shutil.rmtree("trunk/log_history")
    branch = hf_clm.train(settings, branch_from="trunk/checkpoint-8")
    assert branch.state.log_history[0]["step"] == 9
    assert "lacks" not in capsys.readouterr().err

    rows = [{"input_ids": row, "labels": row} for row in support.id_rows(16, shortest=8, longest=8)]
    args = TrainingArguments("stock", max_steps=9, use_cpu=True, save_strategy="no", report_to=[])
    stock = Trainer(AutoModelForCausalLM.from_pretrained(base), args, train_dataset=rows)
    assert stock.train("trunk/checkpoint-8").global_step == 9


def test_a_users_file_in_the_folders_place_is_refused_before_training(settings):
    Path("out").mkdir()
    Path("out/log_history").write_text("mine")
    with pytest.raises(UserError, match="log_history, which hf-clm did not write"):
        hf_clm.train(settings)


@slow
def test_every_rank_gets_the_whole_history(settings):
    target = support.script(
        "from hf_clm.checkpoints import history\n"
        f"vars(history).update({LOW_LIMITS})\n"
        "hf_clm.train(settings)\n"
        "logs = hf_clm.train(settings, num_train_epochs=3).state.log_history\n"
        "assert [log['step'] for log in logs if 'loss' in log] == list(range(1, 19))\n"
    )
    support.forked(settings | {"per_device_train_batch_size": 4}, processes=2, target=target)
    assert "history" in read("out/checkpoint-12", "trainer_state.json")["stateful_callbacks"]["hf_clm"]
