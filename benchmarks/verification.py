"""What verifying tokens costs the loader, on shuffled batches of 64 × 1,024 tokens."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pyarrow as pa

from benchmarks import harness
from hf_clm.data.collator import ClmCollator
from hf_clm.data.reading.inputs import FileInput
from hf_clm.data.reading.rows import IDS, Reading
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.loader import StepLoader
from hf_clm.data.sampling.order import StepOrder
from hf_clm.data.sampling.packing import Packing
from hf_clm.data.sampling.samples import Samples
from hf_clm.data.store import token_store
from hf_clm.data.store.encoder import Encoder

BATCH = 64
BLOCK = 1024
VOCABULARY = 32_000
TOKENS_PER_DOCUMENT = 500
BATCHES_PER_TURN = 32


class Case(NamedTuple):
    title: str
    bytes_verified_when_opened: int
    step_seconds: float  # How long the training thread waits between two batches.
    turns: int


class BatchSeconds(NamedTuple):
    """How long the training thread is held up for a batch."""

    unverified: float
    verified: float


def _write_rows(path: Path, millions: int) -> None:
    generator = np.random.default_rng(0)
    rows_per_million = 1_000_000 // TOKENS_PER_DOCUMENT
    offsets = np.arange(rows_per_million + 1, dtype=np.int32) * TOKENS_PER_DOCUMENT
    with pa.ipc.new_stream(str(path), pa.schema({IDS: pa.list_(pa.uint16())})) as file:
        for _ in range(millions):
            ids = generator.integers(VOCABULARY, size=offsets[-1], dtype=np.uint16)
            file.write_batch(pa.record_batch({IDS: pa.ListArray.from_arrays(offsets, ids)}))


def _open(folder: Path) -> Corpus:
    store = token_store.TokenStore(folder, Encoder(Reading(IDS), VOCABULARY))
    documents, _ = store.load([FileInput(folder / "rows.arrow")], quiet=True)
    return Corpus.of(documents)


def _open_without_verifier(folder: Path) -> Corpus:
    with mock.patch.object(token_store, "_BYTES_VERIFIED_WHEN_OPENED", 0):
        corpus = _open(folder)
    verifier = corpus.reader._verifier  # type: ignore[attr-defined]
    verifier.complete = True  # It has opened no part, and so looks at none for changes either.
    return corpus


def _started_loader(corpus: Corpus, seed: int) -> Iterator[object]:
    samples = Samples(corpus, Packing(BLOCK, packed=True))
    loader = iter(StepLoader(samples, StepOrder(samples, BATCH, seed), ClmCollator(), BATCH, accumulation=1))
    next(loader)  # The first batch draws the epoch's order, which we do not time.
    return loader


def _seconds_of_turn(loader: Iterator[object], step_seconds: float) -> float:
    # Between steps, only the wall clock counts waiting for the reading thread. Otherwise CPU time is steadier.
    clock = time.perf_counter if step_seconds else time.thread_time
    seconds = 0.0
    for _ in range(BATCHES_PER_TURN):
        if step_seconds:
            time.sleep(step_seconds)
        started = clock()
        next(loader)
        seconds += clock() - started
    return seconds


def _batch_seconds(corpus: Corpus, without_verifier: Corpus, case: Case) -> BatchSeconds:
    """The two loaders take turns, so that noise on the machine meets both alike."""
    unverified_loader = _started_loader(without_verifier, seed=0)
    verified_loader = _started_loader(corpus, seed=1)
    unverified = 0.0
    verified = 0.0
    for _ in range(case.turns):
        unverified += _seconds_of_turn(unverified_loader, case.step_seconds)
        verified += _seconds_of_turn(verified_loader, case.step_seconds)
    batches = case.turns * BATCHES_PER_TURN
    return BatchSeconds(unverified=unverified / batches, verified=verified / batches)


def _table_row(folder: Path, case: Case, repeats: int) -> list[str]:
    openings = []
    timings = []
    for _ in range(repeats):
        with mock.patch.object(token_store, "_BYTES_VERIFIED_WHEN_OPENED", case.bytes_verified_when_opened):
            started = time.thread_time()
            corpus = _open(folder)
            openings.append(time.thread_time() - started)
        timings.append(_batch_seconds(corpus, _open_without_verifier(folder), case))
    opening = statistics.median(openings)
    unverified = statistics.median(timing.unverified for timing in timings)
    verified = statistics.median(timing.verified for timing in timings)
    cost = statistics.median(timing.verified / timing.unverified - 1 for timing in timings)
    return [
        case.title,
        f"{opening * 1e3:.0f} ms",
        f"{unverified * 1e6:.0f} µs",
        f"{verified * 1e6:.0f} µs",
        f"{cost:+.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=100, help="tokens in the store")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    turns_in_epoch = options.millions * 10**6 // (BATCH * BLOCK * BATCHES_PER_TURN)
    cases = [
        Case(
            "verified when opened; batches back to back",
            bytes_verified_when_opened=2**62,
            step_seconds=0,
            turns=turns_in_epoch - 1,
        ),
        Case("verified at first use; steps of 10 ms", bytes_verified_when_opened=0, step_seconds=0.01, turns=1),
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_rows(folder / "rows.arrow", options.millions)
        _open(folder)  # This fills the token store.
        rows = [_table_row(folder, case, options.repeats) for case in cases]
    print(f"{options.millions}M tokens, median of {options.repeats}. {harness.machine()}\n")
    harness.print_table(["Parts", "Opening", "A batch, unverified", "Verified", "Change"], rows)


if __name__ == "__main__":
    main()
