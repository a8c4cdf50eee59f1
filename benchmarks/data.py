"""Preparing, opening and feeding data, beside `datasets`. The text is Python's standard library, repeated."""

import argparse
import itertools
import json
import math
import resource
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from benchmarks import harness, large_corpora, long_rows, preparing_workers
from benchmarks.meter import Meter
from hf_clm.system.types import Json, JsonObject

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from hf_clm.data.preparation import Data, Preparation

BLOCK = 1024
VOCABULARY = 32_000
CHARACTERS_PER_ROW = 1000
MEMORY_CAP = 5 * 10**9
CPU_SECONDS_CAP = 600
ROW_LIMIT_MIB = 256
BOMB_MIB = 20_000
MIB = 2**20


def _texts(megabytes: int) -> Iterator[str]:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(file.read_text("utf-8") for file in files)
    rows = [text[start : start + CHARACTERS_PER_ROW] for start in range(0, len(text), CHARACTERS_PER_ROW)]
    return itertools.islice(itertools.cycle(rows), megabytes * 10**6 // CHARACTERS_PER_ROW)


def _write_texts(file: Path, megabytes: int) -> None:
    with open(file, "w", encoding="utf-8") as out:
        for text in _texts(megabytes):
            out.write(text if file.suffix == ".txt" else json.dumps({"text": text}) + "\n")


def _write_ids(file: Path, tokens: int) -> None:
    rows = np.random.RandomState(0).randint(VOCABULARY, size=(1000, BLOCK))
    lines = "".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist())
    with open(file, "w") as out:
        out.writelines(itertools.repeat(lines, math.ceil(tokens / rows.size)))


def _tokenizer(folder: str) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(f"{folder}/tokenizer")


def _preparation(tokenizer: "PreTrainedTokenizerBase", cache: Path, **options: Json) -> "Preparation":
    from transformers import LlamaConfig

    from hf_clm import DataArguments
    from hf_clm.data.preparation import Preparation

    return Preparation(
        options=DataArguments(**options),
        tokenizer=tokenizer,
        config=LlamaConfig(),
        vocab_size=VOCABULARY,
        cache=cache,
        quiet=True,
    )


def _prepare(preparation: "Preparation") -> "Data":
    from hf_clm.data.reading.discovery import discover

    sources = discover(preparation.options, hub={}, evaluate=False)
    return preparation.prepare(sources, trains=True, eval_asked=False, eval_declined=False, seed=0)


# The harness runs each of the next four functions in a process of its own.


def ours(folder: str, name: str) -> dict[str, float]:
    """From a file to its samples."""
    cache = Path(folder, f"cache-{name}")
    preparation = _preparation(_tokenizer(folder), cache, train_file=f"{folder}/{name}")
    with Meter() as meter:
        samples = _prepare(preparation).train
    stored_bytes = sum(file.stat().st_size for file in cache.rglob("*.arrow"))
    return meter.figures() | {"tokens": samples.tokens, "bytes": stored_bytes}


def under_caps(folder: str, name: str, options: JsonObject) -> JsonObject:
    """Prepare one file with the address space capped. This needs Linux."""
    from hf_clm import UserError
    from hf_clm.model.tokenizer import CHATML

    tokenizer = _tokenizer(folder)
    tokenizer.chat_template = CHATML
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        preparation = _preparation(tokenizer, Path(cache), train_file=f"{folder}/{name}", **options)
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS_CAP, CPU_SECONDS_CAP))
        Path("/proc/self/clear_refs").write_text("5")  # This resets the process's peak memory.
        peak_before = harness.peak_resident_bytes()
        started = time.process_time()
        try:
            tokens = _prepare(preparation).ledger["train"]["tokens"]
            outcome = f"{tokens:,} tokens"
        except UserError as error:
            _path, _, reason = str(error).partition(", ")
            outcome = f"refused: {reason[:44]}"
        seconds = time.process_time() - started
        return {"outcome": outcome, "seconds": seconds, "added": harness.peak_resident_bytes() - peak_before}


def with_datasets(folder: str, name: str, tokenize: bool) -> dict[str, float]:
    import datasets

    tokenizer = _tokenizer(folder)

    def into_blocks(batch: dict[str, list]) -> dict[str, list]:
        blocks = {}
        for column, rows in batch.items():
            joined = list(itertools.chain.from_iterable(rows))
            blocks[column] = [joined[start : start + BLOCK] for start in range(0, len(joined) - BLOCK + 1, BLOCK)]
        return {**blocks, "labels": blocks["input_ids"]}

    with Meter() as meter:
        rows = datasets.load_dataset(
            "json", data_files=f"{folder}/{name}", split="train", cache_dir=f"{folder}/datasets"
        )
        if tokenize:
            tokenized = rows.map(lambda batch: tokenizer(batch["text"]), batched=True, remove_columns=["text"])
            tokenized.map(into_blocks, batched=True)
    return meter.figures()


def tokenizer_alone(folder: str, megabytes: int) -> dict[str, float]:
    backend = _tokenizer(folder).backend_tokenizer
    texts = list(_texts(megabytes))
    batch_size = 2000
    with Meter() as meter:
        for start in range(0, len(texts), batch_size):
            backend.encode_batch_fast(texts[start : start + batch_size])
    return meter.figures()


def _measure(function: str, folder: str, **arguments: Json) -> JsonObject:
    result = harness.measure("data", function, folder=folder, **arguments)
    if "error" in result:
        raise RuntimeError(result["error"])
    return result


def _report_limits(folder: str, sizes: list[int], only: list[str] | None) -> None:
    """One row of each size, in MiB, in each format."""
    cases = list(long_rows.cases("".join(_texts(1))))
    trials = list(itertools.product(sizes, cases))
    if max(sizes) > ROW_LIMIT_MIB:
        trials += [(BOMB_MIB, bomb) for bomb in long_rows.BOMBS]
    print("| File | Row, MiB | Result | CPU seconds | Added peak memory, MiB |")
    print("| --- | --- | --- | --- | --- |")
    for size, case in trials:
        if only and case.title not in only:
            continue
        file = Path(folder, f"long.{case.suffix}")
        case.write(file, size)
        result = harness.measure("data", "under_caps", folder=folder, name=file.name, options=case.options)
        file.unlink()
        if "error" in result:
            print(f"| {case.title} | {size} | failed: {result['error'][:60]} | | |", flush=True)
        else:
            figures = f"{result['seconds']:.1f} | {result['added'] / MIB:.0f}"
            print(f"| {case.title} | {size} | {result['outcome']} | {figures} |", flush=True)


def _report_text(folder: str, name: str, megabytes: int) -> float:
    """Returns the seconds that preparing the file took."""
    _write_texts(Path(folder, name), megabytes)
    result = _measure("ours", folder, name=name)
    print(
        f"{name}: {result['seconds']:.1f} s, peak heap {result['heap'] / MIB:.0f} MiB "
        f"({result['added_heap'] / MIB:.0f} above the start)",
        flush=True,
    )
    return result["seconds"]


def _report_peers(folder: str, name: str, megabytes: int, our_seconds: float) -> None:
    peer = _measure("with_datasets", folder, name=name, tokenize=True)["seconds"]
    floor = _measure("tokenizer_alone", folder, megabytes=megabytes)["seconds"]
    print(
        f"  {peer / our_seconds:.2f} × datasets.map ({peer:.1f} s), "
        f"{floor / our_seconds:.2f} × the tokenizer alone ({floor:.1f} s)",
        flush=True,
    )


def _report_ids(folder: str) -> None:
    _write_ids(Path(folder, "ids.jsonl"), tokens=50_000_000)
    result = _measure("ours", folder, name="ids.jsonl")
    peer = _measure("with_datasets", folder, name="ids.jsonl", tokenize=False)["seconds"]
    print(
        f"50M ids: {result['seconds']:.2f} s, {peer / result['seconds']:.2f} × load_dataset ({peer:.2f} s), "
        f"{result['bytes'] / result['tokens']:.2f} bytes a token",
        flush=True,
    )


def main() -> None:
    from hf_clm.model.tokenizer import from_bpe, train_bpe

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        default=["text", "ids", "scale", "heap", "feed", "open", "trillion", "workers"],
        help="text, ids, scale, heap (12 GB of disk), feed (8 GB), open (16 GB), trillion (45 GB), workers or limits",
    )
    parser.add_argument("--row_mib", type=int, nargs="+", default=[8, 257], help="for limits: the rows' sizes")
    parser.add_argument("--only", nargs="+", help="for limits: the files' titles")
    given = parser.parse_args()
    sections = given.sections
    print(harness.machine(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        from_bpe(train_bpe(_texts(5), VOCABULARY)).save_pretrained(f"{folder}/tokenizer")
        if "limits" in sections:
            _report_limits(folder, given.row_mib, given.only)
        if "text" in sections or "scale" in sections:
            seconds = _report_text(folder, "100MB.jsonl", megabytes=100)
            if "text" in sections:
                _report_peers(folder, "100MB.jsonl", megabytes=100, our_seconds=seconds)
        if "scale" in sections:
            _report_text(folder, "10MB.jsonl", megabytes=10)
            _report_text(folder, "1GB.txt", megabytes=1000)
        if "ids" in sections:
            _report_ids(folder)
        if "heap" in sections:
            large_corpora.report_heap(Path(folder, "heap"))
        if "feed" in sections:
            large_corpora.report_feeding(Path(folder, "feed"))
        if "open" in sections:
            large_corpora.report_hundred_million(Path(folder, "open"))
        if "trillion" in sections:
            large_corpora.report_trillion(Path(folder, "trillion"))
        if "workers" in sections:
            file = Path(folder, "workers.jsonl")
            _write_texts(file, preparing_workers.MEGABYTES)
            preparing_workers.report(Path(folder), file, tokenizer=Path(folder, "tokenizer"))


if __name__ == "__main__":
    main()
