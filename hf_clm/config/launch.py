"""What the launcher set up, and what a backend needs that it did not."""

import os
import shutil
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from hf_clm.errors import UserError
from hf_clm.system import internals

_planned: ContextVar[int | None] = ContextVar("planned", default=None)


@contextmanager
def planning_for(processes: int) -> Iterator[None]:
    """Build arguments as for so many processes, without starting them."""
    token = _planned.set(processes)
    try:
        yield
    finally:
        _planned.reset(token)


def is_planning() -> bool:
    return _planned.get() is not None


def is_launched() -> bool:
    """Whether a launcher, such as torchrun or mpirun, started this process."""
    names = ("LOCAL_RANK", "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
    return any(name in os.environ for name in names)


def world_size() -> int:
    """The number of processes, known before they have met."""
    return _planned.get() or int(os.environ.get("WORLD_SIZE", 1))


def prepare(*, use_cpu: bool, deepspeed: bool, fsdp: bool) -> None:
    if fsdp and "LOCAL_RANK" not in os.environ and not _planned.get():
        raise UserError("fsdp needs a launcher. Start with `torchrun --nproc_per_node N -m hf_clm.run`, or drop fsdp.")
    if not deepspeed:
        return
    if "ACCELERATE_CONFIG_DS_FIELDS" in os.environ:
        # accelerate refuses a config beside the launcher's values. They are among our settings by now.
        os.environ["ACCELERATE_CONFIG_DS_FIELDS"] = ""
    if "LOCAL_RANK" not in os.environ:
        # Without these DeepSpeed looks for MPI.
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if shutil.which("ninja") is None:
        # DeepSpeed builds its kernels with ninja, which a venv that is not activated keeps off the PATH.
        os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    if use_cpu:
        os.environ["DS_ACCELERATOR"] = "cpu"
        # `accelerate launch --cpu` sets this, and accelerate then drops DeepSpeed without a word.
        os.environ.pop("ACCELERATE_USE_CPU", None)
        internals.skip_deepspeed_inference_build()


def joined(processes: int) -> int:
    """The number of processes of the run, given how many have met."""
    if processes != world_size() and not _planned.get():
        raise UserError(
            f"the launcher started {world_size()} processes, but they did not form one run. "
            "This device cannot train on several processes; use one, or pass --use_cpu."
        )
    return world_size()
