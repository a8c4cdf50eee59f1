"""The time and the heap of a `with` block. The heap is the process's memory but for mapped files."""

import threading
import time

import psutil

_SECONDS_BETWEEN_READINGS = 0.02


class Meter:
    def __enter__(self) -> "Meter":
        self._heap_readings = [_heap()]
        self._done = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()
        self._started = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._started
        self._done.set()
        self._heap_readings.append(_heap())

    def figures(self) -> dict[str, float]:
        peak = max(self._heap_readings)
        return {"seconds": self.seconds, "heap": peak, "added_heap": peak - self._heap_readings[0]}

    def _watch(self) -> None:
        while not self._done.wait(_SECONDS_BETWEEN_READINGS):
            self._heap_readings.append(_heap())


def _heap() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)
