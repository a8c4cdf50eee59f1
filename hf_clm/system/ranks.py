"""Agreement between the processes of a run. On one process every function here is trivial.

Messages travel on a gloo group of their own. It never touches the GPU, so it costs no host sync. It waits for days,
so that a long data preparation cannot time a waiting rank out; stall.py ends a wait for a rank that has stalled.
"""

import atexit
import contextlib
import os
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from hf_clm.errors import RunError, UserError, first_line
from hf_clm.system.stall import StallWatch

T = TypeVar("T")
_groups: dict[Any, Any] = {}
_watches: dict[Any, StallWatch] = {}


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def is_main() -> bool:
    return rank() == 0


def is_local_main() -> bool:
    return world_size() == 1 or int(os.environ.get("LOCAL_RANK", 0)) == 0


def _side_group() -> Any:
    if dist.group.WORLD not in _groups:
        try:
            _groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timedelta(days=14))
        except RuntimeError as error:
            raise RunError(
                f"the ranks cannot reach each other: {first_line(error)}. If a node's host name does not resolve to "
                "an address that the others can reach, set GLOO_SOCKET_IFNAME to its network interface, such as eth0."
            ) from error
        _watches[dist.group.WORLD] = StallWatch.started()
        # Gloo's threads free their last tensors under the GIL, and abort the process if Python is gone by then.
        atexit.register(time.sleep, 0.1)
    return _groups[dist.group.WORLD]


@contextlib.contextmanager
def in_step(timeout: float) -> Iterator[None]:
    """Within this the ranks keep pace, and one that falls `timeout` seconds behind ends the job."""
    if world_size() == 1:
        yield
        return
    _side_group()
    with _watches[dist.group.WORLD].keeping_pace(timeout):
        yield


@contextlib.contextmanager
def may_take_long() -> Iterator[None]:
    """While any thread is within this, its rank has not stalled, however far behind it is."""
    watch = _watches.get(dist.group.WORLD) if world_size() > 1 else None
    with watch.excused() if watch else contextlib.nullcontext():
        yield


def set_timeout(seconds: float) -> None:
    """How long a rank may be silent, also while the others wait for it to prepare data."""
    if world_size() > 1:
        _side_group()
        _watches[dist.group.WORLD].set_timeout(seconds)


@contextlib.contextmanager
def _waiting() -> Iterator[Any]:
    group = _side_group()
    with _watches[dist.group.WORLD].waiting():
        yield group


def gather(value: T) -> list[T]:
    """Every rank's `value`, in rank order."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    with _waiting() as group:
        dist.all_gather_object(values, value, group=group)
    return values


def largest(*numbers: int) -> list[int]:
    """The largest of each number over all ranks. Cheap enough for every step."""
    return _reduced(numbers, dist.ReduceOp.MAX)


def total(*numbers: int) -> list[int]:
    return _reduced(numbers, dist.ReduceOp.SUM)


def _reduced(numbers: tuple[int, ...], operation: Any) -> list[int]:
    if world_size() == 1:
        return list(numbers)
    values = torch.tensor(numbers)
    with _waiting() as group:
        dist.all_reduce(values, op=operation, group=group)
    return values.tolist()


def summed(tensor: torch.Tensor) -> torch.Tensor:
    """Sum a tensor over all ranks, in place and on its own device."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def together(work: Callable[[], T], *, here: bool = True) -> T:
    """Run `work` on the ranks where `here` holds, while the others wait. Its error is raised on all.

    A rank that waited gets the result of the first rank that worked, which must then pickle.
    """
    if world_size() == 1:
        return work()
    result: Any = None
    failure: Exception | None = None
    if here:
        try:
            result = work()
        except (UserError, RunError) as error:
            failure = error
    reports = gather((here, failure))
    for _, failure in reports:
        if failure is not None:
            raise failure
    if all(worked for worked, _ in reports):
        return result
    first = [worked for worked, _ in reports].index(True)
    shared: Any = gather(result if dist.get_rank() == first else None)[first]
    return result if here else shared


def local_main_first(work: Callable[[], T]) -> T:
    """Run `work` on one process of each node, which fills the caches, and then on the others."""
    results: list[T] = []
    together(lambda: results.append(work()), here=is_local_main())
    if not all(gather(bool(results))):
        together(lambda: results.append(work()), here=not results)
    return results[0]


def leave() -> None:
    """Close the process group, once every rank has got this far."""
    if dist.is_available() and dist.is_initialized():
        largest(0)
        if watch := _watches.pop(dist.group.WORLD, None):
            watch.stop()
        _groups.clear()
        dist.destroy_process_group()
