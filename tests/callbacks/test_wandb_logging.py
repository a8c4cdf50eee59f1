import json
import signal
import struct
from pathlib import Path
from threading import Event

import pytest
from transformers import TrainerCallback

import hf_clm
from hf_clm.callbacks.spike_guard import Spike
from tests import support
from tests.callbacks.test_stop_signal import Send
from tests.servers import serving

KEY = "k" * 40


def records(file):
    """An offline file: a 7-byte header, then 32 KiB blocks of fragments."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if 32768 - at % 32768 < 7:
            at += 32768 - at % 32768
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def exit_codes(folder="out"):
    files = sorted(Path(folder).rglob("offline-run-*/*.wandb"))
    return [record.exit.exit_code for file in files for record in records(file) if record.HasField("exit")]


def offline_runs(folder="out"):
    for file in sorted(Path(folder).rglob("offline-run-*/*.wandb")):
        found = list(records(file))
        history = [
            {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
            for r in found
            if r.HasField("history")
        ]
        yield next(record.run for record in found if record.HasField("run")), history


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
    runs, histories = zip(*offline_runs(), strict=True)
    assert len(runs) == 2 and {(run.run_id, run.project, run.display_name) for run in runs} == {
        (runs[0].run_id, "pets", "first")
    }
    assert {item.key: json.loads(item.value_json) for item in runs[0].config.update}["learning_rate"] == 3e-3
    sent = [
        {key: value for key, value in row.items() if not key.startswith("_")}
        for history in histories
        for row in history
    ]
    assert [row for row in sent if "samples" not in row] == support.lines("out/first")
    assert [row["_step"] for history in histories for row in history] == list(range(len(sent)))
    assert runs[1].resume and exit_codes() == [143, 0]
    assert "the" in next(Path("out").rglob("*.table.json")).read_text()
    output = capsys.readouterr()
    assert output.out.rpartition("wandb sync")[2].splitlines()[0].count("offline-run-") == 2
    assert "hf_secret" not in output.out + output.err
    assert not any(b"hf_secret" in data for data, _ in support.contents("out").values())


@pytest.mark.slow
def test_a_run_begun_from_anothers_checkpoint_has_its_own_id_and_keeps_it(settings, monkeypatch):
    given = {**settings, "project": "pets", "save_steps": 2, "max_steps": 3}
    hf_clm.train(given)
    monkeypatch.setenv("WANDB_NAME", "named outside")
    hf_clm.train(given, output_dir="fork", resume_from_checkpoint="out/checkpoint-2")
    hf_clm.train(given, output_dir="fork", max_steps=4)
    ((first, _),) = offline_runs()
    (fork, history), (extended, _) = offline_runs("fork")
    assert first.run_id != fork.run_id == extended.run_id
    assert (history[0]["_step"], history[0]["optimizer_step"]) == (0, 3)
    assert (first.display_name, fork.display_name) == ("out", "named outside")


def test_an_open_run_is_used_and_left_open(settings):
    import wandb

    with wandb.init(mode="offline", dir=Path("mine").absolute(), config={"learning_rate": "mine"}) as run:
        hf_clm.train(settings, report_to="wandb", max_steps=2)
        assert wandb.run is run and (run.config["learning_rate"], run.config["max_steps"]) == ("mine", 2)
        run.log({"afterwards": 1})
    ((_, history),) = offline_runs("mine")
    assert [row["train/loss"] for row in history[:2]] == support.logged("out", "train/loss")
    assert "afterwards" in history[-1] and not list(offline_runs())


class RaiseOnce(TrainerCallback):
    def __init__(self, step, error):
        self.step, self.error = step, error

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step + 1 == self.step:
            self.step = None
            raise self.error


@pytest.mark.slow
def test_a_crash_is_recorded_wherever_it_happens(settings, monkeypatch):
    given = {**settings, "project": "pets", "max_steps": 2}
    with pytest.raises(ZeroDivisionError):
        hf_clm.train(given, output_dir="step", callbacks=[RaiseOnce(2, ZeroDivisionError())])
    with pytest.raises(ZeroDivisionError), monkeypatch.context() as patch:
        patch.setattr(hf_clm.ClmTrainer, "save_model", lambda *_, **__: 1 / 0)
        hf_clm.train(given, output_dir="export")

    def alone(folder, *callbacks):
        args = hf_clm.ClmTrainingArguments(folder, max_steps=2, project="pets")
        rows = [{"input_ids": row} for row in support.id_rows(16)]
        hf_clm.ClmTrainer(support.tiny_model("llama"), args, train_dataset=rows, callbacks=list(callbacks)).train()

    try:
        alone("alone", RaiseOnce(2, ZeroDivisionError()))
    except ZeroDivisionError:
        alone("retried")
    assert [exit_codes(folder) for folder in ("step", "export", "alone", "retried")] == [[1], [1], [1], [0]]


@pytest.mark.slow
def test_a_rollback_is_no_crash_and_the_summary_is_the_saved_models(settings):
    rising = {"learning_rate": 2.0, "lr_scheduler_type": "linear", "warmup_steps": 4, "max_steps": 4, "eval_steps": 1}
    given = {**settings, **rising, "project": "pets", "spike_guard": "rollback", "load_best_model_at_end": True}
    hf_clm.train(given, callbacks=[RaiseOnce(3, Spike(3, "planted"))])
    assert exit_codes() == [0]
    (file,) = Path("out").rglob("offline-run-*/*.wandb")
    summary = {item.key: item.value_json for record in records(file) for item in record.summary.update}
    saved = support.mean_loss("out", support.id_rows(7, seed=1))
    assert float(summary["eval/loss"]) == pytest.approx(saved) != support.logged("out", "eval/loss")[-1]


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["503", "slow", "slow after the first answer"])
def test_a_bad_server_means_offline(trouble, settings):
    over = Event()

    def answer(path, body):
        if trouble == "503":
            return 503, {}
        if trouble == "slow" or b'"{__typename}"' not in body:
            over.wait(120)
        return 200, {}

    with serving(answer) as address:
        output = support.forked({**settings, "project": "pets"}, WANDB_BASE_URL=address, WANDB_API_KEY=KEY)
        over.set()
    assert "wandb logs offline" in output
    assert [
        row["train/loss"] for _, history in offline_runs() for row in history if "train/loss" in row
    ] == support.logged("out", "train/loss")


@pytest.mark.slow
def test_a_server_that_fails_later_does_not_stop_the_run(settings):
    def answer(path, body):
        if Path("out/metrics.jsonl").exists() and Path("out/metrics.jsonl").stat().st_size:
            return 503, {}
        project = {"id": "p", "name": "pets", "entity": {"id": "e", "name": "team"}}
        if b"upsertBucket" in body:
            name = json.loads(body)["variables"]["name"]
            return 200, {
                "data": {
                    "upsertBucket": {
                        "bucket": {"id": "r", "name": name, "displayName": "out", "project": project},
                        "inserted": True,
                    }
                }
            }
        return 200, {
            "data": {
                "viewer": {"id": "u", "entity": "team", "username": "team", "flags": "{}", "teams": {"edges": []}},
                "model": None,
            }
        }

    with serving(answer) as address:
        output = support.launch({**settings, "project": "pets"}, WANDB_BASE_URL=address, WANDB_API_KEY=KEY)
    assert f"wandb: {address}/team/pets" in output and "did not finish uploading" in output
    assert support.read("out", "run.json")["status"] == "finished"
