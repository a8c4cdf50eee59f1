"""Ending a job in which one rank has stalled, and naming that rank.

A collective's own timeout cannot say who is missing, and under NCCL it kills the process without a word from us. So a
thread on each rank posts a pulse, and the number of collectives that its rank has entered, to the launcher's store.
A rank has stalled when its pulse stops while another waits, or when it is behind while all should keep pace.
"""

import atexit
import contextlib
import itertools
import json
import os
import socket
import sys
import threading
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import torch.distributed as dist

from hf_clm.system import internals

_PULSES = 20  # within one timeout
_LIMIT = 17  # pulses; the rest of the timeout is for ending the job before a collective's own timeout does
_LONGEST_PAUSE_SECONDS = 5
_watches = itertools.count()


@dataclass
class Report:
    host: str
    pulse: int
    collectives: int
    keeps_pace: bool  # false while it may take any time, as for preparing data


class StallWatch:
    def __init__(self, store: dist.Store, rank: int, ranks: int) -> None:
        self.store, self.rank, self.ranks = store, rank, ranks
        self.timeout = 1800.0
        self._keeps_pace = self._waits = self._excused = False
        self._stopped, self._changed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="hf-clm-stall-watch", daemon=True)
        self._last: dict[int, Report] = {}
        self._silent: dict[int, float] = {}  # seconds, by rank
        self._behind: dict[int, float] = {}

    @classmethod
    def started(cls) -> "StallWatch":
        # A launcher keeps its store when it restarts the ranks.
        prefix = f"hf-clm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_watches)}"
        watch = cls(dist.PrefixStore(prefix, internals.own_store_connection()), dist.get_rank(), dist.get_world_size())
        watch._post(pulse=0)
        watch._thread.start()
        atexit.register(watch.stop)
        return watch

    def stop(self) -> None:
        self._stopped.set()
        self._changed.set()
        self._thread.join(1)

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        self._changed.set()

    @contextlib.contextmanager
    def keeping_pace(self, timeout: float) -> Iterator[None]:
        before, self._keeps_pace = self._keeps_pace, True
        self.set_timeout(timeout)
        try:
            yield
        finally:
            self._keeps_pace = before

    @contextlib.contextmanager
    def excused(self) -> Iterator[None]:
        self._excused = True
        try:
            yield
        finally:
            self._excused = False

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        self._waits = True
        try:
            yield
        finally:
            self._waits = False

    def _run(self) -> None:
        # Time is counted in pauses, so that a job that was suspended as a whole has not stalled.
        with contextlib.suppress(RuntimeError, ValueError):  # the store or the process group has closed
            before = None
            for pulse in itertools.count(1):
                pause = min(self.timeout / _PULSES, _LONGEST_PAUSE_SECONDS)
                cut_short = self._changed.wait(pause)
                self._changed.clear()
                if self._stopped.is_set():
                    return
                own = self._post(pulse)
                if self.store.check(["verdict"]):
                    self._end()
                # The others' reports are read only while this rank is getting nowhere.
                if own.collectives == before and (self._keeps_pace or self._waits):
                    self._judge(own, 0 if cut_short else pause)
                else:
                    self._last, self._silent, self._behind = {}, {}, {}
                before = own.collectives

    def _post(self, pulse: int) -> Report:
        keeps_pace = self._keeps_pace and not self._excused
        report = Report(socket.gethostname(), pulse, internals.collectives_begun(), keeps_pace)
        self.store.set(str(self.rank), json.dumps(asdict(report)))
        return report

    def _judge(self, own: Report, seconds: float) -> None:
        reports = [Report(**json.loads(text)) for text in self.store.multi_get([str(n) for n in range(self.ranks)])]
        for rank, report in enumerate(reports):
            last = self._last.get(rank, report)
            silent = report.pulse == last.pulse
            behind = report.keeps_pace and report.collectives == last.collectives < own.collectives
            self._silent[rank] = self._silent.get(rank, 0) + seconds if silent else 0
            self._behind[rank] = self._behind.get(rank, 0) + seconds if behind else 0
            self._last[rank] = report
        limit = self.timeout * _LIMIT / _PULSES
        stalled = [rank for rank in range(self.ranks) if max(self._silent[rank], self._behind[rank]) >= limit]
        if stalled:
            names = " and ".join(f"rank {rank} on {reports[rank].host}" for rank in stalled[:4])
            names += f" and {len(stalled) - 4} more" if len(stalled) > 4 else ""
            self.store.set(
                "verdict",
                f"{names} {'has' if len(stalled) == 1 else 'have'} stalled, and ddp_timeout is {self.timeout:g} s. "
                "The same command continues from the last checkpoint. If it was only slow, raise ddp_timeout.",
            )
            self._end()

    def _end(self) -> None:
        """The main thread is stuck, so the process ends from here. One rank of each node says why."""
        verdict = self.store.get("verdict").decode()
        if self.store.add(f"said on {socket.gethostname()}", 1) == 1:
            with contextlib.suppress(OSError):
                print(f"\nhf-clm: error: {verdict}\n", file=sys.stderr, flush=True)
        os._exit(1)
