"""What is particular to S3: parts, long listings, and uploads that a kill has left."""

import os
import tracemalloc
from pathlib import Path

import pytest

import hf_clm
from benchmarks.forked import Ranks
from hf_clm.checkpoints.mirror import index as indexes
from hf_clm.checkpoints.mirror import object_storage, place
from hf_clm.errors import UserError
from hf_clm.system.urls import Unreachable
from tests import support
from tests.checkpoints.mirror.runs import checkpoints, fetch, files, new_run, objects, save, send_all

pytestmark = pytest.mark.slow
MIB = 2**20


@pytest.fixture
def storage(s3, monkeypatch):
    monkeypatch.setattr(object_storage, "PART_BYTES", 5 * MIB)  # S3 takes none that is smaller.
    return place.root(f"{s3.url}/runs/out")


def test_a_large_file_goes_in_parts_and_only_a_dropped_part_goes_twice(s3, storage, monkeypatch):
    monkeypatch.setattr(object_storage, "_PARTS_AT_ONCE", 2)
    folder = new_run()
    send_all(folder, storage)  # The client's own memory is not counted.
    save(folder, 1, weights=os.urandom(MIB + 1) * 64)
    to_drop = {"partNumber=2", f"bytes={5 * MIB}-{10 * MIB - 1}"}

    def is_first_of_its_kind(request):
        found = to_drop & {*request.query.split("&"), request.range}
        to_drop.difference_update(found)
        return bool(found)

    s3.proxy.drop_when = is_first_of_its_kind
    tracemalloc.start()
    send_all(folder, storage)
    fetch(storage, "fetched")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 48 * MIB
    assert not to_drop and s3.proxy.count("PUT", "safetensors") == s3.proxy.count("GET", "safetensors") == 13 + 1
    assert files("fetched") == files("out")


def test_an_upload_that_an_outage_cuts_off_is_discarded_and_finished_files_stay(s3, storage):
    folder = new_run()
    save(folder, 1, more={"optimizer.pt": bytes(6 * MIB)})
    s3.proxy.before = lambda request: setattr(s3.proxy, "down", "partNumber" in request.query or s3.proxy.down)
    with pytest.raises(Unreachable):
        send_all(folder, storage)
    assert s3.unfinished_uploads() == ["runs/out/checkpoint-1/optimizer.pt"]

    s3.proxy.before, s3.proxy.down = lambda request: None, False
    storage._call("create_multipart_upload", Bucket=s3.name, Key="runs/out/mine.tar")
    send_all(folder, storage)
    assert s3.unfinished_uploads() == ["runs/out/mine.tar"]
    assert s3.proxy.count("PUT", "model.safetensors") == 1 and objects(s3) == files("out")


def test_listings_of_more_than_1000_keys(s3, storage):
    theirs = {f"a/{number}": b"" for number in range(1001)}
    s3.put({f"runs/out/{name}": content for name, content in theirs.items()})
    folder = new_run()
    save(folder, 1)
    send_all(folder, storage)
    assert files(fetch(storage, "fetched").path) == files("out")

    s3.put({"runs/out/checkpoint-2/config.json": b"mine"})
    save(folder, 2)
    with pytest.raises(UserError, match=r"would overwrite \S+/checkpoint-2/config.json"):
        send_all(folder, storage)
    assert objects(s3).items() >= theirs.items()


def test_sigkill_during_an_upload_leaves_the_checkpoint_before(settings, s3, storage):
    settings = {**support.without(settings, "validation_file"), "max_steps": 4, "save_steps": 2, "save_total_limit": 1}
    hf_clm.train(settings, output_dir="whole")
    settings["mirror_to"] = f"{s3.url}/runs"
    source = """
import pathlib, time
class Pause(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        while state.global_step == 3 and not pathlib.Path("sent").exists():
            time.sleep(0.01)
hf_clm.train(settings, callbacks=[Pause()])
"""

    def kill_halfway(request):
        if request.method == "PUT" and request.key.endswith("checkpoint-2/manifest.json"):
            Path("sent").touch()
        if request.method == "PUT" and request.key.endswith("checkpoint-4/rng_state.pth"):
            run.members[0].kill()

    s3.proxy.before = kill_halfway
    run = Ranks(support.command(settings, target=support.script(source))[1:], folder=Path(), log=Path("log.txt"))
    assert run.wait() == -9
    s3.proxy.before = lambda request: None
    assert "checkpoint-4/optimizer.pt" in objects(s3) and list(indexes.read(storage).facts) == ["checkpoint-2"]

    hf_clm.train(settings, output_dir="new/out")
    assert support.distance("new/out", "whole") == 0
    assert objects(s3) == files("new/out") and checkpoints("new/out") == [4]
