"""What verifying tokens costs the loader, on shuffled batches of 64 × 1,024 tokens."""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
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
from hf_clm.data.sampling.samples import Samples
from hf_clm.data.store import token_store as store
from hf_clm.data.store.encoder import Encoder

BATCH, BLOCK, VOCABULARY, DOCUMENT = 64, 1024, 32_000, 500
TURN = 32  # batches


def _write_rows(path: Path, millions: int) -> None:
    draw, rows = np.random.default_rng(0), 1_000_000 // DOCUMENT
    offsets = np.arange(rows + 1, dtype=np.int32) * DOCUMENT
    with pa.ipc.new_stream(str(path), pa.schema({IDS: pa.list_(pa.uint16())})) as file:
        for _ in range(millions):
            ids = draw.integers(VOCABULARY, size=rows * DOCUMENT, dtype=np.uint16)
            file.write_batch(pa.record_batch({IDS: pa.ListArray.from_arrays(offsets, ids)}))


def _open(folder: Path) -> Corpus:
    tokens = store.TokenStore(folder, Encoder(Reading(IDS), VOCABULARY))
    return Corpus.of(tokens.load([FileInput(folder / "rows.arrow")], quiet=True)[0])


def _loader(corpus: Corpus, seed: int) -> Iterator[object]:
    samples = Samples(corpus, BLOCK, packed=True)
    return iter(StepLoader(samples, StepOrder(samples, BATCH, seed), ClmCollator(), BATCH, passes=1))


def _batch_seconds(corpus: Corpus, step_seconds: float, turns: int) -> tuple[float, float]:
    """How long the training thread is held up for a batch, without and with verification. The two take turns."""
    plain = Corpus(corpus.runs, corpus.bounds, corpus.checksums)  # the same memory, with no parts to verify
    loaders, seconds = (_loader(plain, 0), _loader(corpus, 1)), [0.0, 0.0]
    # With a step to wait in, the clock counts waiting for the reading thread. Without, CPU time is the steadier.
    clock = time.perf_counter if step_seconds else time.thread_time
    for loader in loaders:
        next(loader)  # draws the epoch's order
    for _, which, _ in itertools.product(range(turns), range(2), range(TURN)):
        if step_seconds:
            time.sleep(step_seconds)
        started = clock()
        next(loaders[which])
        seconds[which] += clock() - started
    return seconds[0] / (turns * TURN), seconds[1] / (turns * TURN)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=100, help="tokens in the store")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_rows(folder / "rows.arrow", options.millions)
        _open(folder)
        for case, budget, step_seconds, turns in (
            (
                "verified when opened; batches back to back",
                2**62,
                0,
                options.millions * 10**6 // (BATCH * BLOCK * TURN) - 1,
            ),
            ("verified at first use; steps of 10 ms", 0, 0.01, 1),
        ):
            openings, pairs = [], []
            for _ in range(options.repeats):
                with mock.patch.object(store, "_VERIFIED_WHEN_OPENED", budget):
                    started = time.thread_time()
                    corpus = _open(folder)
                    openings.append(time.thread_time() - started)
                pairs.append(_batch_seconds(corpus, step_seconds, turns))
            plain, verified = (statistics.median(side) for side in zip(*pairs, strict=True))
            cost = statistics.median(with_ / without - 1 for without, with_ in pairs)
            opening = statistics.median(openings)
            rows.append(
                [case, f"{opening * 1e3:.0f} ms", f"{plain * 1e6:.0f} µs", f"{verified * 1e6:.0f} µs", f"{cost:+.1%}"]
            )
    print(f"{options.millions}M tokens, median of {options.repeats}. {harness.machine()}\n")
    harness.print_table(["Parts", "Opening", "A batch, unverified", "Verified", "Change"], rows)


if __name__ == "__main__":
    main()
