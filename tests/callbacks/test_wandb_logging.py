import json
import signal
import struct
from pathlib import Path
from threading import Event
from typing import NamedTuple

import pytest
from transformers import TrainerCallback

import hf_clm
from hf_clm.callbacks.spike_guard import Spike
from tests import support
from tests.callbacks.test_stop_signal import Send, has_logged
from tests.servers import serving

KEY = "k" * 40

# An offline file is a header, and then blocks of fragments. Each fragment has a header of the same size.
HEADER_BYTES = 7
BLOCK_BYTES = 32768
WHOLE_RECORD = 1
LAST_FRAGMENT = 4


def records(file):
    from wandb.proto.wandb_internal_pb2 import Record

    data = file.read_bytes()
    position = HEADER_BYTES
    pending = b""
    while position + HEADER_BYTES <= len(data):
        left_in_block = BLOCK_BYTES - position % BLOCK_BYTES
        if left_in_block < HEADER_BYTES:
            position += left_in_block
            continue
        _checksum, length, kind = struct.unpack_from("<IHB", data, position)
        position += HEADER_BYTES
        pending += data[position : position + length]
        position += length
        if kind in (WHOLE_RECORD, LAST_FRAGMENT):
            yield Record.FromString(pending)
            pending = b""


class Start(NamedTuple):
    """What wandb has stored of one start of a run."""

    run: object
    rows: list[dict]
    summary: dict[str, str]
    exit_codes: list[int]


def offline_starts(folder="out"):
    starts = []
    for file in sorted(Path(folder).rglob("offline-run-*/*.wandb")):
        found = list(records(file))
        starts.append(
            Start(
                run=next(record.run for record in found if record.HasField("run")),
                rows=[as_dict(record.history.item) for record in found if record.HasField("history")],
                summary={item.key: item.value_json for record in found for item in record.summary.update},
                exit_codes=[record.exit.exit_code for record in found if record.HasField("exit")],
            )
        )
    return starts


def as_dict(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def offline_rows(folder="out"):
    return [row for start in offline_starts(folder) for row in start.rows]


def sent(metric, folder="out"):
    return [row[metric] for row in offline_rows(folder) if metric in row]


def exit_codes(folder="out"):
    return [code for start in offline_starts(folder) for code in start.exit_codes]


def without_wandbs_keys(row):
    return {key: value for key, value in row.items() if not key.startswith("_")}


def trainer_without_a_job(folder, *callbacks):
    args = hf_clm.ClmTrainingArguments(folder, max_steps=2, project="pets")
    rows = [{"input_ids": row} for row in support.id_rows(16)]
    return hf_clm.ClmTrainer(support.tiny_model("llama"), args, train_dataset=rows, callbacks=list(callbacks))


def test_an_offline_run_holds_the_metrics_and_goes_on_after_a_resume(text_settings, capsys):
    given = {
        **text_settings,
        "project": "pets",
        "run_name": "first",
        "logging_steps": 1,
        "sample_prompts": ["the"],
        "hub_token": "hf_secret",
    }
    with pytest.raises(SystemExit):
        hf_clm.train(given, callbacks=[Send(2, signal.SIGTERM)])
    hf_clm.train(given)

    first, second = [start.run for start in offline_starts()]
    for run in (first, second):
        assert (run.run_id, run.project, run.display_name) == (first.run_id, "pets", "first")
    assert second.resume
    assert exit_codes() == [143, 0]
    assert as_dict(first.config.update)["learning_rate"] == 3e-3

    rows = offline_rows()
    assert [without_wandbs_keys(row) for row in rows if "samples" not in row] == support.lines("out/first")
    assert [row["_step"] for row in rows] == list(range(len(rows)))
    assert "the" in next(Path("out").rglob("*.table.json")).read_text()

    output = capsys.readouterr()
    folders_to_sync = output.out.rpartition("wandb sync")[2].splitlines()[0]
    assert folders_to_sync.count("offline-run-") == 2
    assert "hf_secret" not in output.out + output.err
    assert not any(b"hf_secret" in data for data, _ in support.contents("out").values())


@pytest.mark.slow
def test_a_run_begun_from_anothers_checkpoint_has_its_own_id_and_keeps_it(settings, monkeypatch):
    given = {**settings, "project": "pets", "save_steps": 2, "max_steps": 3}
    hf_clm.train(given)
    monkeypatch.setenv("WANDB_NAME", "named outside")
    hf_clm.train(given, output_dir="fork", resume_from_checkpoint="out/checkpoint-2")
    hf_clm.train(given, output_dir="fork", max_steps=4)
    (original,) = offline_starts()
    fork, extended = offline_starts("fork")
    assert original.run.run_id != fork.run.run_id
    assert fork.run.run_id == extended.run.run_id
    assert (fork.rows[0]["_step"], fork.rows[0]["optimizer_step"]) == (0, 3)
    assert (original.run.display_name, fork.run.display_name) == ("out", "named outside")


def test_an_open_run_is_used_and_left_open(settings):
    import wandb

    with wandb.init(mode="offline", dir=Path("mine").absolute(), config={"learning_rate": "mine"}) as run:
        hf_clm.train(settings, report_to="wandb", max_steps=2)
        assert wandb.run is run
        assert (run.config["learning_rate"], run.config["max_steps"]) == ("mine", 2)
        run.log({"afterwards": 1})
    (start,) = offline_starts("mine")
    assert [row["train/loss"] for row in start.rows[:2]] == support.logged("out", "train/loss")
    assert "afterwards" in start.rows[-1]
    assert offline_starts() == []


class LogsToWandb(TrainerCallback):
    """Written as for a stock Trainer."""

    def on_train_begin(self, args, state, control, **kwargs):
        self.log(begins_after=state.global_step)

    def on_step_begin(self, args, state, control, **kwargs):
        self.log(users_step=state.global_step + 1)

    def on_train_end(self, args, state, control, **kwargs):
        self.log(ends_after=state.global_step)

    def log(self, **row):
        import wandb

        wandb.log(row)


def test_a_users_callback_may_call_wandb_log():
    import wandb

    trainer_without_a_job("out", LogsToWandb()).train()
    assert (sent("begins_after"), sent("users_step"), sent("ends_after")) == ([0], [1, 2], [2])
    assert sent("train/loss") == support.logged("out", "train/loss")
    assert exit_codes() == [0]
    assert wandb.run is None


@pytest.mark.slow
def test_the_users_rows_and_ours_keep_their_order_across_a_resume(settings):
    given = {**settings, "project": "pets", "max_steps": 6, "logging_steps": 3}
    with pytest.raises(SystemExit):
        hf_clm.train(given, callbacks=[LogsToWandb(), Send(5, signal.SIGTERM)])
    hf_clm.train(given, callbacks=[LogsToWandb()])
    assert sent("users_step") == [1, 2, 3, 4, 5, 6]
    assert sent("train/loss") == support.logged("out", "train/loss")
    # The row that ended the first start came after its checkpoint, which could not count it.
    counts = [row["_step"] for row in offline_rows() if row.get("ends_after") != 5]
    assert counts == list(range(len(counts)))


@pytest.mark.slow
def test_a_run_that_another_trainer_has_left_open_is_not_taken_for_the_users():
    evaluating = trainer_without_a_job("evaluating")
    evaluating.evaluate(evaluating.train_dataset)
    try:
        trainer_without_a_job("training").train()
    finally:
        evaluating.close()
    assert (len(sent("eval/loss", "evaluating")), len(sent("train/loss", "evaluating"))) == (1, 0)
    assert (len(sent("eval/loss", "training")), len(sent("train/loss", "training"))) == (0, 1)


class RaiseOnce(TrainerCallback):
    def __init__(self, step, error):
        self.step = step
        self.error = error

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step + 1 == self.step:
            self.step = None
            raise self.error


@pytest.mark.slow
def test_a_crash_is_recorded_wherever_it_happens(settings, monkeypatch):
    given = {**settings, "project": "pets", "max_steps": 2}
    with pytest.raises(ZeroDivisionError):
        hf_clm.train(given, output_dir="step", callbacks=[RaiseOnce(2, ZeroDivisionError())])
    assert exit_codes("step") == [1]

    with pytest.raises(ZeroDivisionError), monkeypatch.context() as patch:
        patch.setattr(hf_clm.ClmTrainer, "save_model", lambda *_, **__: 1 / 0)
        hf_clm.train(given, output_dir="export")
    assert exit_codes("export") == [1]

    try:
        trainer_without_a_job("alone", RaiseOnce(2, ZeroDivisionError())).train()
    except ZeroDivisionError:
        trainer_without_a_job("retried").train()
    assert exit_codes("alone") == [1]
    assert exit_codes("retried") == [0]


@pytest.mark.slow
def test_a_rollback_is_no_crash_and_the_summary_is_the_saved_models(settings):
    rising = {"learning_rate": 2.0, "lr_scheduler_type": "linear", "warmup_steps": 4, "max_steps": 4, "eval_steps": 1}
    given = {**settings, **rising, "project": "pets", "spike_guard": "rollback", "load_best_model_at_end": True}
    hf_clm.train(given, callbacks=[RaiseOnce(3, Spike(3, "planted"))])
    (start,) = offline_starts()
    assert start.exit_codes == [0]
    loss_of_saved_model = pytest.approx(support.mean_loss("out", support.id_rows(7, seed=1)))
    assert float(start.summary["eval/loss"]) == loss_of_saved_model
    assert support.logged("out", "eval/loss")[-1] != loss_of_saved_model


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["503", "slow", "slow after the first answer"])
def test_a_bad_server_means_offline(trouble, settings):
    run_has_ended = Event()

    def answer(path, body):
        if trouble == "503":
            return 503, {}
        is_first_question = b'"{__typename}"' in body
        if trouble == "slow" or not is_first_question:
            run_has_ended.wait(120)
        return 200, {}

    with serving(answer) as address:
        output = support.forked({**settings, "project": "pets"}, WANDB_BASE_URL=address, WANDB_API_KEY=KEY)
        run_has_ended.set()
    assert "wandb logs offline" in output
    assert sent("train/loss") == support.logged("out", "train/loss")


@pytest.mark.slow
def test_a_server_that_fails_later_does_not_stop_the_run(settings):
    def answer(path, body):
        if has_logged():
            return 503, {}
        if b"upsertBucket" in body:
            project = {"id": "p", "name": "pets", "entity": {"id": "e", "name": "team"}}
            run = {"id": "r", "name": json.loads(body)["variables"]["name"], "displayName": "out", "project": project}
            return 200, {"data": {"upsertBucket": {"bucket": run, "inserted": True}}}
        viewer = {"id": "u", "entity": "team", "username": "team", "flags": "{}", "teams": {"edges": []}}
        return 200, {"data": {"viewer": viewer, "model": None}}

    with serving(answer) as address:
        output = support.launch({**settings, "project": "pets"}, WANDB_BASE_URL=address, WANDB_API_KEY=KEY)
    assert f"wandb: {address}/team/pets" in output
    assert "did not finish uploading" in output
    assert support.read("out", "run.json")["status"] == "finished"
