import json
import signal
import struct
from pathlib import Path
from threading import Event

import pytest

import hf_clm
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


def offline_runs():
    for file in sorted(Path("out").rglob("offline-run-*/*.wandb")):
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
    assert "the" in next(Path("out").rglob("*.table.json")).read_text()
    output = capsys.readouterr()
    assert "wandb sync" in output.out and "hf_secret" not in output.out + output.err
    assert not any(b"hf_secret" in data for data, _ in support.contents("out").values())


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
        output = support.launch({**settings, "project": "pets"}, WANDB_BASE_URL=address, WANDB_API_KEY=KEY)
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
