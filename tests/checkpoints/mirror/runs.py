"""Run folders with a few bytes for weights, written as a run writes them."""

from pathlib import Path

from hf_clm.checkpoints import catalog, retention
from hf_clm.checkpoints.mirror import index as indexes
from hf_clm.checkpoints.mirror.fetching import Fetcher
from hf_clm.checkpoints.mirror.policy import Policy
from hf_clm.checkpoints.mirror.sending import Sender
from hf_clm.checkpoints.run_folder import RunFolder

BOOKKEEPING = ("_lock", "_hf-clm-files.jsonl", indexes.FILE)


def new_run(path="out", run_id="first"):
    folder = RunFolder(Path(path))
    folder.update(identity={"seed": 1}, status="running", tracker_id=run_id)
    return folder


def stage(folder, name, weights, more=None):
    folder.open_staging(name)
    for file, content in {"config.json": b"{}", "model.safetensors": weights, **(more or {})}.items():
        (folder.staging(name) / file).write_bytes(content)


def save(folder, step, weights=None, limit=None, more=None, **facts):
    folder.append("metrics.jsonl", {"optimizer_step": step})
    name = f"checkpoint-{step}"
    stage(folder, name, weights or b"step %d" % step, more)
    sequence = catalog.next_sequence(folder.path, folder.read())
    folder.publish(name, {"step": step, "kind": catalog.REQUESTED, "sequence": sequence, **facts})
    retention.prune(folder, limit, rolls_back=False)


def export(folder, name, weights):
    stage(folder, name, weights, {"README.md": b"card"})
    if name == "model":
        folder.publish_final({"step": 9})
    else:
        folder.publish(name, {"step": 9})


def send_all(folder, storage, **policy):
    sender = Sender(folder, storage, Policy(**policy))
    while not sender.send():
        pass
    return sender


def fetch(storage, path, **policy):
    fetcher = Fetcher(RunFolder(Path(path)), storage, indexes.read(storage))
    fetcher.fetch_all_but_checkpoints()
    fetcher.fetch_checkpoints(Policy(**policy))
    return fetcher.folder


def files(folder):
    """Without the bookkeeping, which differs between a run folder and its mirror."""
    found = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in found.items() if name not in BOOKKEEPING}


def objects(s3, folder="runs/out/"):
    found = {key.removeprefix(folder): content for key, content in s3.objects(folder).items()}
    return {name: content for name, content in found.items() if name not in BOOKKEEPING}


def checkpoints(folder):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in Path(folder).glob("checkpoint-*"))
