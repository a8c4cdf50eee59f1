"""Keeping a rank that has failed alive while the main rank has work to finish.

A launcher ends every rank as soon as one exits. The ranks cannot meet in a collective, since some may be waiting in
another. So the main rank keeps raising a number in the launcher's store, and the others stay while it rises.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from hf_clm.system import internals, ranks

PULSE_SECONDS = 0.5
_PULSES_MISSED = 6
_KEY = "hf-clm/main-is-busy"


@contextlib.contextmanager
def while_main_is_busy(is_busy: Callable[[], bool]) -> Iterator[Callable[[], None]]:
    """Yields the function in which another rank waits. Only the main rank's `is_busy` is asked."""
    if ranks.world_size() == 1 or not ranks.is_main():
        yield _linger
        return
    has_ended = threading.Event()
    store = internals.own_store_connection()

    def pulse() -> None:
        with contextlib.suppress(RuntimeError):  # The store has closed.
            while not has_ended.wait(PULSE_SECONDS):
                if is_busy():
                    store.add(_KEY, 1)

    thread = threading.Thread(target=pulse, name="hf-clm-busy", daemon=True)
    thread.start()
    try:
        yield _linger
    finally:
        has_ended.set()
        thread.join(timeout=1)


def _linger() -> None:
    with contextlib.suppress(RuntimeError, ValueError):  # The store has gone with the main rank.
        store = internals.own_store_connection()
        before = None
        while (now := store.add(_KEY, 0)) != before:
            before = now
            time.sleep(_PULSES_MISSED * PULSE_SECONDS)
