"""Which worker this process is, as `--shard` and torchrun say, and what it may use of its machine."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hf_clm.config import launch
from hf_clm.data.prepared.progress import Shard, shares
from hf_clm.data.store.encoder import MOST_DEFAULT_THREADS
from hf_clm.errors import UserError
from hf_clm.system.cores import usable_cores

_TOKENIZER_THREADS = "RAYON_NUM_THREADS"  # The tokenizers library reads it when it first needs its threads.


@dataclass(frozen=True)
class Worker:
    shard: Shard
    rank: int = 0
    ranks: int = 1  # They share the shard.
    local_rank: int = 0
    local_ranks: int = 1

    @classmethod
    def of_this_process(cls, shard: Shard) -> "Worker":
        if "WORLD_SIZE" not in os.environ:
            return cls(shard)
        ranks = _variable("WORLD_SIZE", default=1)
        if ranks > 1 and "RANK" not in os.environ:
            raise UserError("WORLD_SIZE is set, and RANK is not. Start with torchrun, or unset it and use --shard.")
        rank = _variable("RANK", default=0)
        if rank >= ranks:
            raise UserError(f"RANK is {rank}, and must be below WORLD_SIZE, which is {ranks}.")
        return cls(
            shard,
            rank=rank,
            ranks=ranks,
            local_rank=_variable("LOCAL_RANK", default=0),
            local_ranks=_variable("LOCAL_WORLD_SIZE", default=1),
        )

    def __str__(self) -> str:
        names = [f"shard {self.shard.number} of {self.shard.of}"] if self.shard.of > 1 else []
        if self.ranks > 1:
            names.append(f"rank {self.rank} of {self.ranks}")
        return ", ".join(names)

    @property
    def is_one_of_several(self) -> bool:
        return self.shard.of > 1 or self.ranks > 1

    @property
    def cores(self) -> int:
        return max(1, usable_cores() // max(1, self.local_ranks))

    @property
    def default_threads(self) -> int:
        return min(self.cores, MOST_DEFAULT_THREADS)

    def units_of_shard(self, work: Sequence[int]) -> range:
        """`work` is that of each unit."""
        return shares(work, self.shard.of)[self.shard.number]

    def own_units(self, work: Sequence[int]) -> range:
        of_shard = self.units_of_shard(work)
        own = shares(work[of_shard.start : of_shard.stop], self.ranks)[self.rank]
        return of_shard[own.start : own.stop]

    @property
    def keeps_torchrun_alive(self) -> bool:
        """One node's torchrun serves the others' rendezvous, and they stop their workers soon after it has gone."""
        return "TORCHELASTIC_RUN_ID" in os.environ and self.ranks > self.local_ranks and self.local_rank == 0


@contextlib.contextmanager
def working_alone(worker: Worker) -> Iterator[None]:
    """Hide the launcher, so that no library makes this process join the others, and keep it to its own cores."""
    hidden = {name: os.environ.pop(name) for name in (*launch.LAUNCHER_VARIABLES, "RANK") if name in os.environ}
    sets_threads = _TOKENIZER_THREADS not in os.environ
    os.environ.setdefault(_TOKENIZER_THREADS, str(worker.cores))
    try:
        yield
    finally:
        os.environ.update(hidden)
        if sets_threads:
            del os.environ[_TOKENIZER_THREADS]


def _variable(name: str, default: int) -> int:
    value = os.environ.get(name, str(default))
    if not value.isdecimal():
        raise UserError(f"{name} must be a whole number, not {value!r}.")
    return int(value)
