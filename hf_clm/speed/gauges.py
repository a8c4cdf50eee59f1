"""Measurements of the device itself: its best matmul, and the most memory that a piece of work takes."""

import threading
import time
from types import TracebackType

import torch

from hf_clm.system.device import Device

_LONG_ENOUGH_SECONDS = 0.02
_REPEATS = 12
_SECONDS_BETWEEN_READINGS = 0.02


def best_matmul_flops(device: Device, dtype: torch.dtype) -> float:
    """FLOP/s of the fastest of a few large matmuls. It takes about a second."""
    best = 0.0
    for side in (256, 512, 1024, 2048, 4096, 8192):
        left, right, result = torch.randn(3, side, side, dtype=dtype, device=device.place)
        seconds = []
        for _ in range(_REPEATS):
            device.synchronize()
            started = time.perf_counter()
            torch.mm(left, right.t(), out=result)
            device.synchronize()
            seconds.append(time.perf_counter() - started)
        best = max(best, 2 * side**3 / min(seconds))
        if min(seconds) > _LONG_ENOUGH_SECONDS:
            break
    return best


class PeakMemory:
    """`with PeakMemory(device) as peak:` leaves the most that was in use in `peak.bytes`.

    Allocators keep what they have taken, so it is enough to measure now and then.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.bytes = 0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def _watch(self) -> None:
        while not self._done.wait(_SECONDS_BETWEEN_READINGS):
            self._measure()

    def _measure(self) -> None:
        self.bytes = max(self.bytes, self.device.memory_in_use())

    def __enter__(self) -> "PeakMemory":
        self._thread.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._done.set()
        self._thread.join()
        self._measure()
