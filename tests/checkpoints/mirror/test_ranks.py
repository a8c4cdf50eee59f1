"""A mirror under several processes."""

import pytest

from tests import support

pytestmark = pytest.mark.slow
# The uninterrupted run. Then one that is stopped, loses its disk, and is started again.
LOSES_ITS_DISK = """
import contextlib, shutil
rank = int(os.environ["RANK"])
folder = f"node-{rank}/out" if settings.get("save_on_each_node") else "out"
hf_clm.train(settings, output_dir=f"whole-{folder}", mirror_to=None)

class Stop(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1:
            signal.raise_signal(signal.SIGTERM)

with contextlib.suppress(SystemExit):
    hf_clm.train(settings, output_dir=folder, callbacks=[Stop()], mirror_to=FIRST_MIRROR)
if rank == LOSING_RANK:
    shutil.rmtree(folder)
torch.distributed.barrier()
hf_clm.train(settings, output_dir=folder)
"""
OWN_NODES = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}


@pytest.fixture
def settings(settings):
    return {**support.without(settings, "validation_file", "num_train_epochs"), "max_steps": 4, "mirror_to": "mirror"}


def script(first_mirror="mirror", losing_rank=0):
    return support.script(f"FIRST_MIRROR, LOSING_RANK = {first_mirror!r}, {losing_rank}\n{LOSES_ITS_DISK}")


@pytest.mark.parametrize(
    "backend",
    [{"deepspeed": support.zero(3)}, {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}],
    ids=["zero3", "fsdp"],
)
def test_sharded_checkpoints_come_back_whole(backend, settings):
    output = support.forked(settings | backend, 2, script())
    assert output.count("Fetching checkpoint-2") == 1 and "resuming after step 2" in output
    assert support.distance("out", "whole-out") == 0 == support.distance("mirror/out", "out")


def test_a_new_node_gets_a_checkpoint_that_only_the_first_node_had(settings):
    settings["save_on_each_node"] = True
    output = support.forked(settings, 2, script(first_mirror=None, losing_rank=1), **OWN_NODES)
    assert output.count("Fetching checkpoint-2") == 1
    assert support.distance("node-1/out", "whole-node-0/out") == 0 == support.distance("node-0/out", "node-1/out")


SLOW_MIRROR = """
import time
from hf_clm.checkpoints.mirror.storage import Folder
write = Folder.write

def write_slowly(self, key, chunks, size):
    if key.endswith("optimizer.pt"):
        time.sleep(SECONDS)
    write(self, key, chunks, size)
Folder.write = write_slowly
"""


def test_the_other_ranks_outwait_their_timeout_at_the_end(settings):
    source = f"SECONDS = 7{SLOW_MIRROR}hf_clm.train(settings, ddp_timeout=6)"
    output = support.forked(settings, 2, support.script(source))
    assert "Waiting for the mirror mirror/out to get checkpoint-4" in output
    assert support.distance("mirror/out", "out") == 0


def test_a_rank_that_fails_stays_until_the_mirror_has_the_last_checkpoint(settings):
    source = """
class Fail(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        if args.process_index == 1:
            raise KeyError("broken")
hf_clm.train(settings, save_steps=2, callbacks=[Fail()])
"""
    output = support.forked(settings, 2, support.script(f"SECONDS = 4{SLOW_MIRROR}{source}"), status=1)
    assert "KeyError: 'broken'" in output
    assert "checkpoint-2" in support.read("mirror/out", "_hf-clm-mirror.json")["facts"]
