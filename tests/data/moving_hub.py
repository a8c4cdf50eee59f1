"""A hub on loopback whose branches can be moved, and runs against it. A script, since the hub's address is set once."""

import contextlib
import hashlib
import io
import json
import os
import re
import resource
import shutil
import signal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import unquote, urlparse

MAIN: dict[str, str] = {}  # each repository's newest commit; its files are in hub/COMMIT
ASKED: list[tuple[str, str]] = []  # the repository and the revision of each file that was asked for


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        name, action, revision, file = re.search(r"(team/\w+)/?([\w-]*)/?([^/]*)/?(.*)", path).groups()
        commit = MAIN[name] if revision in ("", "main") else revision
        folder = Path("hub", commit)
        files = [{"type": "file", "path": p.name, "size": p.stat().st_size, "oid": p.name} for p in folder.glob("*")]
        body = None
        if action == "resolve":
            ASKED.append((name, revision))
            body = (folder / file).read_bytes() if (folder / file).is_file() else None
        elif action in ("", "revision"):
            siblings = [{"rfilename": entry["path"]} for entry in files]
            body = json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
        elif action == "paths-info":
            wanted = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            body = json.dumps([entry for entry in files if entry["path"] in wanted]).encode()
        elif action == "tree" and not file:
            body = json.dumps(files).encode()
        self.answer(body, commit)

    def answer(self, body, commit):
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", commit)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        else:
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body or b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
Thread(target=server.serve_forever, daemon=True).start()
os.environ.update(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HOME=os.path.abspath("home"))
os.environ.update(
    HF_HUB_OFFLINE="0", HF_DATASETS_OFFLINE="0", HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1"
)

import pytest  # noqa: E402
from transformers import TrainerCallback  # noqa: E402

import hf_clm  # noqa: E402
from hf_clm.config.settings import from_python  # noqa: E402
from hf_clm.errors import RunError  # noqa: E402
from hf_clm.job.preparing import prepare_job  # noqa: E402
from hf_clm.model.tokenizer import from_bpe, train_bpe  # noqa: E402
from tests import support  # noqa: E402


def push(seed):
    """Move each branch to other weights, config, tokenizer and rows, and return the new commits."""
    for number, name in enumerate(["team/model", "team/tokenizer", "team/rows"]):
        MAIN[name] = f"{seed}{number}" * 20
    model = support.tiny_model("llama", seed, vocab_size=300, eos_token_id=0, rms_norm_eps=1e-5 * seed)
    model.save_pretrained(f"hub/{MAIN['team/model']}")
    from_bpe(train_bpe(support.texts(20), 280 + seed)).save_pretrained(f"hub/{MAIN['team/tokenizer']}")
    support.write_jsonl(f"hub/{MAIN['team/rows']}/train.jsonl", [{"text": text} for text in support.texts(9, seed)])
    return dict(MAIN)


class Stop(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 3:
            raise InterruptedError


def train(**given):
    """The run folder and what the run printed, or None if it was stopped."""
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.suppress(InterruptedError):
        return hf_clm.train(SETTINGS, **given).args.output_dir, said.getvalue()


SETTINGS = {
    "model_name_or_path": "team/model", "tokenizer_name": "team/tokenizer", "dataset_name": "team/rows",
    "max_steps": 4, "save_steps": 2, "block_size": 16, "per_device_train_batch_size": 2, "use_cpu": True,
}  # fmt: skip
first = push(1)
train(output_dir="undisturbed")
train(callbacks=[Stop()], mirror_to="mirror")
train(callbacks=[Stop()], mirror_to="mirror", output_dir="named", lora_r=2)
second = push(2)

Path("runs").rename("lost")
for given in ({}, {"output_dir": "empty disk/named", "lora_r": 2}):
    mirrored = prepare_job(from_python(SETTINGS, {**given, "mirror_to": "mirror"}, ()), uses_mirror=True)
    assert sorted(mirrored.model.commits.values()) == sorted(first.values()), given
Path("lost").rename("runs")

folder, said = train()
assert [folder] == list(map(str, Path("runs").iterdir())) and support.distance(folder, "undisturbed") == 0
assert all(f"keeps to {commit}" in said for commit in first.values()), said
assert sorted(support.read(folder, "run.json")["identity"]["hub commits"].values()) == sorted(first.values())

train(output_dir="named", lora_r=2)
assert support.read("named/adapter", "adapter_config.json")["revision"] == first["team/model"]
adapted = prepare_job(from_python(SETTINGS, {"model_name_or_path": "named/adapter", "output_dir": "adapted"}, ()))
assert adapted.model.config.rms_norm_eps == 1e-5

for given, wanted in (
    ({"resume_from_checkpoint": "undisturbed/checkpoint-2", "output_dir": "other"}, first),
    ({"resume_from_checkpoint": False, "output_dir": "undisturbed"}, second),
    ({"seed": 1}, second),
    ({"seed": 1, "dataset_revision": first["team/rows"]}, {**second, "team/rows": first["team/rows"]}),
):
    assert sorted(prepare_job(from_python(SETTINGS, given, ())).model.commits.values()) == sorted(wanted.values()), (
        given
    )
assert {revision for _, revision in ASKED} <= {*first.values(), *second.values()}, set(ASKED)

record = support.read("undisturbed", "run.json")
del record["identity"]["hub commits"]  # as an earlier release wrote it
Path("undisturbed/run.json").write_text(json.dumps(record))
MAIN.update(first)
assert "has not recorded which commit of the model team/model@main" in train(output_dir="undisturbed")[1]

for seed, commit in enumerate(["a" * 40, "b" * 40]):
    train(output_dir=f"adapter-{seed}", lora_r=2, seed=seed)
    shutil.copytree(f"adapter-{seed}/adapter", f"hub/{commit}")
MAIN["team/adapter"] = "a" * 40
continuing = {"adapter_name_or_path": "team/adapter", "model_name_or_path": None, "tokenizer_name": None}
train(**continuing, output_dir="continued")
train(**continuing, output_dir="stopped", callbacks=[Stop()])
MAIN["team/adapter"] = "b" * 40
assert f"keeps to {'a' * 40}" in train(**continuing, output_dir="stopped")[1]
assert support.distance("stopped", "continued") == 0

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, -1))
with pytest.raises(RunError, match=r"cannot write to the cache .*full: File too large. Free space"):
    train(cache_dir="full")
