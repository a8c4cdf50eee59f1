"""A mirror under several processes."""

import pytest

from tests import support
from tests.checkpoints.mirror.runs import files

pytestmark = pytest.mark.slow
# The run is stopped, loses its disk, and is started again.
LOSES_ITS_DISK = """
import contextlib
rank = int(os.environ["RANK"])
folder = f"node-{rank}/out" if settings.get("save_on_each_node") else "out"

class Stop(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1:
            signal.raise_signal(signal.SIGTERM)

with contextlib.suppress(SystemExit):
    hf_clm.train(settings, output_dir=folder, callbacks=[Stop()], mirror_to=FIRST_MIRROR)
if rank == LOSING_RANK:
    os.rename(folder, "lost")
torch.distributed.barrier()
hf_clm.train(settings, output_dir=folder)
"""
OWN_NODES = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}


@pytest.fixture
def settings(settings):
    settings = support.without(settings, "validation_file", "num_train_epochs")
    return {**settings, "max_steps": 3, "save_steps": 2, "mirror_to": "mirror"}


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
    assert files("out/checkpoint-2") == files("lost/checkpoint-2") and files("mirror/out") == files("out")


def test_a_new_node_gets_a_checkpoint_that_only_the_first_node_had(settings):
    settings["save_on_each_node"] = True
    output = support.forked(settings, 2, script(first_mirror=None, losing_rank=1), **OWN_NODES)
    assert output.count("Fetching checkpoint-2") == 1
    assert support.distance("node-0/out", "node-1/out") == 0


SLOW_MIRROR = """
import time
from hf_clm.checkpoints.mirror.storage import Folder
write = Folder.write

def write_slowly(self, key, chunks, size):
    if key == SLOW_KEY:
        time.sleep(2.5)
    write(self, key, chunks, size)
Folder.write = write_slowly
"""


def test_the_other_ranks_outwait_their_timeout_at_the_end(settings):
    source = """
import contextlib, datetime
from hf_clm import run
from hf_clm.system import ranks
mirrored = run.mirrored

def set_timeouts(seconds):
    ranks.set_timeout(seconds)
    torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=seconds))

@contextlib.contextmanager
def impatient_at_the_end(*arguments, **keywords):
    with mirrored(*arguments, **keywords):
        yield
        set_timeouts(2)
    set_timeouts(600)

run.mirrored = impatient_at_the_end
SLOW_KEY = "model.safetensors"
hf_clm.train(settings)
"""
    output = support.forked(settings, 2, support.script(SLOW_MIRROR + source))
    assert "Waiting for the mirror mirror/out to get" in output
    assert support.distance("mirror/out", "out") == 0


def test_a_rank_that_fails_stays_until_the_mirror_has_the_last_checkpoint(settings):
    source = """
class Fail(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        if args.process_index == 1:
            raise KeyError("broken")

from hf_clm.system import lingering
lingering.PULSE_SECONDS = 0.15
SLOW_KEY = "checkpoint-2/optimizer.pt"
hf_clm.train(settings, callbacks=[Fail()])
"""
    output = support.forked(settings, 2, support.script(SLOW_MIRROR + source), status=1)
    assert "KeyError: 'broken'" in output
    assert "checkpoint-2" in support.read("mirror/out", "_hf-clm-mirror.json")["facts"]
