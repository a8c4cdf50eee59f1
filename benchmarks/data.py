"""Preparing, opening and feeding data, beside `datasets`. The text is Python's standard library, repeated."""

import argparse
import itertools
import json
import resource
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import harness, long_rows

BLOCK, VOCABULARY = 1024, 32_000
MEMORY_CAP, CPU_SECONDS_CAP = 5 * 10**9, 600


def _rows(megabytes: int) -> Iterator[str]:
    text = "".join(file.read_text("utf-8") for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    pieces = [text[at : at + 1000] for at in range(0, len(text), 1000)]
    return itertools.islice(itertools.cycle(pieces), megabytes * 1000)


def _timed(work: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    """The heap is the process's memory but for mapped files, above what it had at the start."""

    def heap() -> int:
        info = psutil.Process().memory_info()
        return info.rss - getattr(info, "shared", 0)

    readings, done = [heap()], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            readings.append(heap())

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    result = work()
    done.set()
    return result, {
        "seconds": time.perf_counter() - started,
        "heap": max(readings),
        "added_heap": max(readings) - readings[0],
    }


def _tokenizer(folder: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(f"{folder}/tokenizer")


def ours(folder: str, name: str, feed: bool = False) -> dict[str, float]:
    from transformers import LlamaConfig

    from hf_clm import ClmCollator, DataArguments
    from hf_clm.data.preparation import Preparation
    from hf_clm.data.reading.discovery import discover
    from hf_clm.data.sampling.loader import StepLoader
    from hf_clm.data.sampling.order import StepOrder

    options, cache = DataArguments(train_file=f"{folder}/{name}"), Path(folder, f"cache-{name}")
    preparation = Preparation(options, _tokenizer(folder), LlamaConfig(), VOCABULARY, cache, quiet=True)

    def to_a_batch() -> tuple[Any, Iterator]:
        samples = preparation.prepare(discover(options, {}, False), True, False, False, 0).train
        order = StepOrder(samples, 8, 0)
        batches = iter(StepLoader(samples, order, ClmCollator(), 8, 1, epoch=3, done=order.steps_per_epoch // 2))
        next(batches)
        return samples, batches

    (samples, batches), result = _timed(to_a_batch)
    if feed:
        tokens, timing = _timed(lambda: sum(batch["input_ids"].numel() for batch in itertools.islice(batches, 20_000)))
        result["fed_per_second"] = tokens / timing["seconds"]
    return {**result, "tokens": samples.tokens, "bytes": sum(file.stat().st_size for file in cache.rglob("*.arrow"))}


def under_caps(folder: str, name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Prepare one file with the address space capped. Needs Linux."""
    from transformers import LlamaConfig

    from hf_clm import DataArguments, UserError
    from hf_clm.data.preparation import Preparation
    from hf_clm.data.reading.discovery import discover
    from hf_clm.model.tokenizer import CHATML

    tokenizer, arguments = _tokenizer(folder), DataArguments(train_file=f"{folder}/{name}", **options)
    tokenizer.chat_template = CHATML
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS_CAP, CPU_SECONDS_CAP))
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        preparation = Preparation(arguments, tokenizer, LlamaConfig(), VOCABULARY, Path(cache), quiet=True)
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
        before, started = harness.peak_resident_bytes(), time.process_time()
        try:
            data = preparation.prepare(discover(arguments, {}, False), True, False, False, 0)
            outcome = f"{data.ledger['train']['tokens']:,} tokens"
        except UserError as error:
            outcome = "refused: " + str(error).partition(", ")[2][:44]
        seconds = time.process_time() - started
        return {"outcome": outcome, "seconds": seconds, "added": harness.peak_resident_bytes() - before}


def limits(folder: str, sizes: list[int], only: list[str] | None) -> None:
    """One row of each size in each format. The limit is 256 MiB."""
    work = [(case, size) for size in sizes for case in long_rows.cases("".join(_rows(1)))]
    work += [(bomb, 20_000) for bomb in long_rows.BOMBS if max(sizes) > 256]
    print("| File | Row, MiB | Result | CPU seconds | Added peak memory, MiB |\n" + "| --- " * 5 + "|")
    for case, size in work:
        if only and case.title not in only:
            continue
        file = Path(folder, f"long.{case.suffix}")
        case.write(file, size)
        result = harness.measure("data", "under_caps", folder=folder, name=file.name, options=case.options)
        file.unlink()
        if "error" in result:
            print(f"| {case.title} | {size} | failed: {result['error'][:60]} | | |", flush=True)
        else:
            figures = f"{result['seconds']:.1f} | {result['added'] / 2**20:.0f}"
            print(f"| {case.title} | {size} | {result['outcome']} | {figures} |", flush=True)


def with_datasets(folder: str, name: str, tokenize: bool) -> dict[str, float]:
    import datasets

    tokenizer = _tokenizer(folder)

    def grouped(batch: dict[str, list]) -> dict[str, list]:
        joined = {key: list(itertools.chain.from_iterable(rows)) for key, rows in batch.items()}
        blocks = {
            key: [ids[at : at + BLOCK] for at in range(0, len(ids) - BLOCK + 1, BLOCK)] for key, ids in joined.items()
        }
        return {**blocks, "labels": blocks["input_ids"]}

    def work() -> None:
        rows = datasets.load_dataset(
            "json", data_files=f"{folder}/{name}", split="train", cache_dir=f"{folder}/datasets"
        )
        if tokenize:
            rows.map(lambda batch: tokenizer(batch["text"]), batched=True, remove_columns=["text"]).map(
                grouped, batched=True
            )

    return _timed(work)[1]


def tokenizer_alone(folder: str, megabytes: int) -> dict[str, float]:
    backend, texts = _tokenizer(folder).backend_tokenizer, list(_rows(megabytes))
    return _timed(lambda: [len(backend.encode_batch_fast(texts[at : at + 2000])) for at in range(0, len(texts), 2000)])[
        1
    ]


def _write_ids(file: Path, tokens: int) -> None:
    lines = "".join(
        json.dumps({"input_ids": row}) + "\n"
        for row in np.random.RandomState(0).randint(VOCABULARY, size=(1000, BLOCK)).tolist()
    )
    with open(file, "w") as out:
        out.writelines(itertools.repeat(lines, -(-tokens // (1000 * BLOCK))))


def main() -> None:
    from hf_clm.model.tokenizer import from_bpe, train_bpe

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        default=["text", "ids", "scale", "open"],
        help="text, ids, scale (slow), open (8 GB of disk) or limits",
    )
    parser.add_argument("--row_mib", type=int, nargs="+", default=[8, 257], help="for limits: the rows' sizes")
    parser.add_argument("--only", nargs="+", help="for limits: the files' titles")
    given = parser.parse_args()
    parts = given.parts
    print(harness.machine(), flush=True)
    with tempfile.TemporaryDirectory() as folder:

        def measure(function: str, **arguments: Any) -> dict[str, Any]:
            result = harness.measure("data", function, folder=folder, **arguments)
            if "error" in result:
                raise RuntimeError(result["error"])
            return result

        def text(name: str, megabytes: int) -> dict[str, Any]:
            with open(Path(folder, name), "w", encoding="utf-8") as out:
                out.writelines(
                    row if name.endswith("txt") else json.dumps({"text": row}) + "\n" for row in _rows(megabytes)
                )
            result = measure("ours", name=name)
            print(
                f"{name}: {result['seconds']:.1f} s, peak heap {result['heap'] / 2**20:.0f} MiB "
                f"({result['added_heap'] / 2**20:.0f} above the start)",
                flush=True,
            )
            return result

        from_bpe(train_bpe(_rows(5), VOCABULARY)).save_pretrained(f"{folder}/tokenizer")
        if "limits" in parts:
            limits(folder, given.row_mib, given.only)
        if "text" in parts or "scale" in parts:
            seconds = text("100MB.jsonl", 100)["seconds"]
        if "text" in parts:
            peer, floor = (
                measure("with_datasets", name="100MB.jsonl", tokenize=True)["seconds"],
                measure("tokenizer_alone", megabytes=100)["seconds"],
            )
            print(
                f"  {peer / seconds:.2f} × datasets.map ({peer:.1f} s), {floor / seconds:.2f} × the tokenizer alone "
                f"({floor:.1f} s)",
                flush=True,
            )
        if "scale" in parts:
            text("10MB.jsonl", 10)
            text("1GB.txt", 1000)
        if "ids" in parts:
            _write_ids(Path(folder, "ids.jsonl"), 50_000_000)
            own, peer = (
                measure("ours", name="ids.jsonl"),
                measure("with_datasets", name="ids.jsonl", tokenize=False)["seconds"],
            )
            print(
                f"50M ids: {own['seconds']:.2f} s, {peer / own['seconds']:.2f} × load_dataset ({peer:.2f} s), "
                f"{own['bytes'] / own['tokens']:.2f} bytes a token",
                flush=True,
            )
        if "open" in parts:
            _write_ids(Path(folder, "billion.jsonl"), 10**9)
            measure("ours", name="billion.jsonl")
            own = measure("ours", name="billion.jsonl", feed=True)
            print(
                f"1B tokens: open and seek in {own['seconds']:.2f} s, feed {own['fed_per_second'] / 1e6:.0f}M tokens a "
                "second in batches of 8"
            )


if __name__ == "__main__":
    main()
