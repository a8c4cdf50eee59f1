"""`hf-clm prepare --to` on one large file, by one worker and by two, each kept to one core."""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import harness

# Each worker spends some seconds on imports, which a real corpus would dwarf.
MEGABYTES = 600


class Timing(NamedTuple):
    seconds: float  # from the first launch to the last exit
    core_seconds: float


def measure(folder: Path, file: Path, tokenizer: Path) -> dict[str, float]:
    """`file` holds JSON Lines of text. The corpora are written below `folder`, and removed again."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        one_row = Path(scratch, "one-row.jsonl")
        with open(file, "rb") as rows:
            one_row.write_bytes(rows.readline())
        _prepare(one_row, tokenizer, Path(scratch, "warm-up"), workers=1)
        start_up = _prepare(one_row, tokenizer, Path(scratch, "start-up"), workers=1)

        corpus = Path(scratch, "corpus")
        one = _prepare(file, tokenizer, corpus, workers=1)
        manifest = (corpus / "hf-clm-corpus.json").read_bytes()
        shutil.rmtree(corpus)
        two = _prepare(file, tokenizer, corpus, workers=2)
        if (corpus / "hf-clm-corpus.json").read_bytes() != manifest:
            raise RuntimeError("two workers made another corpus than one")
        ledger = json.loads((corpus / "ledger.json").read_text())["train"]
        stored_bytes = sum(path.stat().st_size for path in corpus.rglob("*") if path.is_file())
        stored_bytes -= sum(path.stat().st_size for path in (corpus / "tokenizer").iterdir())
        id_bytes = 2 if json.loads(manifest)["sources"][0]["facts"]["id_type"] == "uint16" else 4

    tokens, documents = ledger["tokens"], ledger["documents"]
    return {
        "tokens": tokens,
        "documents": documents,
        "one_worker_seconds": one.seconds,
        "two_workers_seconds": two.seconds,
        "speed_up": one.seconds / two.seconds,
        "start_up_seconds": start_up.seconds,
        "tokens_per_core_second": tokens / (one.core_seconds - start_up.core_seconds),
        "input_bytes_per_token": file.stat().st_size / tokens,
        "bytes_per_token": stored_bytes / tokens,
        "bytes_per_document": (stored_bytes - id_bytes * tokens) / documents,  # beside its ids
    }


def _prepare(file: Path, tokenizer: Path, corpus: Path, workers: int) -> Timing:
    command = [sys.executable, "-m", "hf_clm", "prepare", "--train_file", str(file), "--tokenizer_name", str(tokenizer)]
    command += ["--to", str(corpus), "--cache_dir", str(corpus.parent / "cache"), "--disable_tqdm"]
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < workers:
        raise RuntimeError(f"this needs {workers} cores")
    core_seconds_before = _core_seconds_of_children()
    started = time.perf_counter()
    processes = [
        subprocess.Popen(
            [*command, "--shard", f"{worker}/{workers}"],
            stdout=subprocess.DEVNULL,
            cwd=harness.ROOT,
            preexec_fn=partial(os.sched_setaffinity, 0, {cores[worker]}),
        )
        for worker in range(workers)
    ]
    statuses = [process.wait() for process in processes]
    if any(statuses):
        raise RuntimeError(f"the workers ended with the statuses {statuses}")
    return Timing(time.perf_counter() - started, core_seconds=_core_seconds_of_children() - core_seconds_before)


def _core_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def report(folder: Path, file: Path, tokenizer: Path) -> dict[str, float]:
    result = measure(folder, file, tokenizer)
    print(f"Preparing {file.stat().st_size / 1e6:,.0f} MB of JSON Lines in one file, {result['tokens']:,} tokens\n")
    harness.print_table(
        ["What", "Result"],
        [
            ["one worker of one core", f"{result['one_worker_seconds']:.1f} s"],
            ["two workers of one core each", f"{result['two_workers_seconds']:.1f} s"],
            ["two ÷ one, in speed", f"{result['speed_up']:.2f}"],
            ["each worker's start-up, which those include", f"{result['start_up_seconds']:.1f} s"],
            ["tokens a core-second, after start-up", f"{result['tokens_per_core_second']:,.0f}"],
            ["bytes a token, in all", f"{result['bytes_per_token']:.2f}"],
            ["bytes a document, beside its ids", f"{result['bytes_per_document']:.1f}"],
        ],
    )
    return result


def main() -> None:
    from benchmarks import data
    from hf_clm.model.tokenizer import from_bpe, train_bpe

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=MEGABYTES)
    megabytes = parser.parse_args().megabytes
    print(f"{harness.machine()}\n")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        from_bpe(train_bpe(data._texts(5), data.VOCABULARY)).save_pretrained(folder / "tokenizer")
        data._write_texts(folder / "text.jsonl", megabytes)
        report(folder, folder / "text.jsonl", tokenizer=folder / "tokenizer")


if __name__ == "__main__":
    main()
