"""A start's time and heap, and the speed of feeding, from 0.2M to 1B documents. `benchmarks.data` runs these."""

import itertools
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import harness, synthetic_corpora
from benchmarks.meter import Meter
from benchmarks.synthetic_prepared import write_prepared
from hf_clm.data.collator import Batch
from hf_clm.system import disk
from hf_clm.system.types import Json, JsonObject

BATCH = 8
MIB = 2**20
_BATCHES_FROM_DISK = 1_000
_BATCHES_FROM_MEMORY = 20_000
_SUFFIXES_OF_TOKENS = (".arrow", ".unit", ".bin")
_FEW_DOCUMENTS = 200_000
_MANY_DOCUMENTS = 20_000_000
_TINY_MODEL = {
    "vocab_size": synthetic_corpora.VOCABULARY,
    "eos_token_id": 2,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
_WAYS_TO_TRAIN: dict[str, JsonObject] = {
    "packed": {"packing": True},
    "a sample for each document": {"packing": False},
    "isolated, 5% held out": {"packing": True, "isolate_documents": True, "validation_split_percentage": 5},
    "packing: whole": {"packing": "whole"},
}


def start(folder: str, options: JsonObject, feed: bool = False) -> dict[str, float]:
    """All that a run does with its settings and data, up to a batch in the middle of its fourth epoch.

    The harness runs this in a process of its own. With `feed`, the batches after that one are timed too.
    """
    from hf_clm import ClmCollator
    from hf_clm.config.settings import from_command_line
    from hf_clm.data.batching import step_loader
    from hf_clm.job.preparing import prepare_job

    with Meter() as starting:
        job = prepare_job(from_command_line([_settings_file(Path(folder), options)]))
        loader = step_loader(
            job.data.train, ClmCollator(), args=job.args, workload=job.workload, may_regroup=False, omitted_steps=()
        )
        loader.set_epoch(3)
        batches = iter(loader.after(len(loader) // 2))
        next(batches)
    result = starting.figures() | {"since_launch": time.time() - psutil.Process().create_time()}
    if feed:
        files = [file for file in Path(folder).rglob("*") if file.suffix in _SUFFIXES_OF_TOKENS]
        _drop_from_memory(files)
        result["fed_from_disk"] = _tokens_per_second(batches, _BATCHES_FROM_DISK)
        for file in files:
            disk.file_digest(file)  # Reading it brings it into the system's memory.
        result["fed_from_memory"] = _tokens_per_second(batches, _BATCHES_FROM_MEMORY)
    return result | {"tokens": job.data.ledger["train"]["tokens"]}


def _drop_from_memory(files: list[Path]) -> None:
    """Pages that the start has mapped stay."""
    os.sync()
    for file in files:
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _tokens_per_second(batches: Iterator[Batch], count: int) -> float:
    started = time.perf_counter()
    tokens = sum(batch["input_ids"].numel() for batch in itertools.islice(batches, count))
    return tokens / (time.perf_counter() - started)


def prepare(folder: str, options: JsonObject, to: str) -> JsonObject:
    from hf_clm import cli

    if cli.main(["prepare", _settings_file(Path(folder), options), "--to", to]):
        raise SystemExit(1)
    return {}


def _settings_file(folder: Path, options: JsonObject) -> str:
    settings = {
        "model_type": "llama",
        "config_overrides": _TINY_MODEL,
        "block_size": 1024,
        "per_device_train_batch_size": BATCH,
        "num_train_epochs": 4,
        "use_cpu": True,
        "cache_dir": str(folder / "cache"),
        "output_dir": str(folder / "run"),
    }
    disk.write_json(folder / "settings.json", settings | options)
    return str(folder / "settings.json")


def _measure(function: str, folder: Path, **arguments: Json) -> JsonObject:
    result = harness.measure("large_corpora", function, folder=str(folder), **arguments)
    if "error" in result:
        raise RuntimeError(result["error"])
    return result


def _two_starts(folder: Path, options: JsonObject) -> tuple[JsonObject, JsonObject]:
    return _measure("start", folder, options=options), _measure("start", folder, options=options)


def _in_three_forms(folder: Path, documents: int, mean_length: int) -> dict[str, JsonObject]:
    """The options for each way to train on them, by title."""
    folder.mkdir(parents=True)
    rows = str(folder / "rows")
    synthetic_corpora.write_rows(Path(rows), documents, mean_length=mean_length)
    synthetic_corpora.write_megatron(folder / "megatron", documents, mean_length=mean_length, sparse=False)
    _measure("prepare", folder, options={"train_file": rows}, to=str(folder / "prepared"))
    _measure("start", folder, options={"train_file": rows, "packing": True})  # These fill the token store.
    _measure("start", folder, options={"train_file": rows, "packing": False})
    shutil.rmtree(folder / "cache" / "hf-clm" / "arrays-v1", ignore_errors=True)
    cases = {f"token store, {way}": {"train_file": rows} | options for way, options in _WAYS_TO_TRAIN.items()}
    cases["prepared corpus, packed"] = {"train_file": str(folder / "prepared"), "packing": True}
    cases["Megatron, packed"] = {"train_file": str(folder / "megatron")}
    paths = (rows, str(folder / "prepared"), str(folder / "megatron"))
    mixture = [{"path": path, "weight": weight} for weight, path in enumerate(paths, start=1)]
    cases["a mixture of the three, packed"] = {"train_file": mixture, "packing": True}
    return cases


def report_heap(folder: Path) -> None:
    """It needs 12 GB of disk."""
    few = _in_three_forms(folder / "few", _FEW_DOCUMENTS, mean_length=32)
    many = _in_three_forms(folder / "many", _MANY_DOCUMENTS, mean_length=32)
    rows = []
    for title in many:
        small_first, small_second = _two_starts(folder / "few", few[title])
        first, second = _two_starts(folder / "many", many[title])
        rows.append(
            [
                title,
                f"{small_second['heap'] / MIB:.0f}",
                f"{(first['heap'] - small_first['heap']) / MIB:+.0f}",
                f"{(second['heap'] - small_second['heap']) / MIB:+.0f}",
                f"{first['seconds']:.1f}",
                f"{second['seconds']:.1f}",
            ]
        )
    header = ["Data", "Heap at 0.2M, MiB", "At 20M: first start", "second", "First start, s", "second"]
    harness.print_table(header, rows)
    shutil.rmtree(folder)


def report_feeding(folder: Path) -> None:
    """It needs 8 GB of disk, and Linux. The corpora are too large to be verified at the start."""
    rows = []
    for title, options in _in_three_forms(folder, 620_000, mean_length=1000).items():
        result = _measure("start", folder, options=options, feed=True)
        rows.append([title, f"{result['fed_from_memory'] / 1e6:.1f}", f"{result['fed_from_disk'] / 1e6:.1f}"])
    harness.print_table(["Data", "M tokens a second, from memory", "from the disk"], rows)
    shutil.rmtree(folder)


def report_hundred_million(folder: Path) -> None:
    """It needs 16 GB of disk."""
    folder.mkdir()
    synthetic_corpora.write_rows(folder / "rows", 100_000_000, mean_length=12)
    ways = {way: {"train_file": str(folder / "rows")} | options for way, options in _WAYS_TO_TRAIN.items()}
    _report_starts(folder, {f"100M documents, token store, {way}": options for way, options in ways.items()})


def report_trillion(folder: Path) -> None:
    """It needs 45 GB of disk, and a file system with sparse files."""
    documents, mean_length = 10**9, 1000
    ways = {way: _WAYS_TO_TRAIN[way] for way in ("packed", "a sample for each document")}
    folder.mkdir()
    write_prepared(folder / "prepared", documents, mean_length=mean_length, end_of_text=_TINY_MODEL["eos_token_id"])
    data = {"train_file": str(folder / "prepared")}
    _report_starts(folder, {f"1B documents, prepared, {way}": data | options for way, options in ways.items()})
    folder.mkdir()
    synthetic_corpora.write_megatron(folder / "megatron", documents, mean_length=mean_length, sparse=True)
    data = {"train_file": str(folder / "megatron")}
    _report_starts(folder, {f"1B documents, Megatron, {way}": data | options for way, options in ways.items()})


def _report_starts(folder: Path, cases: dict[str, JsonObject]) -> None:
    rows = []
    for title, options in cases.items():
        first, second = _two_starts(folder, options)
        rows.append(
            [
                title,
                f"{second['tokens'] / 1e9:,.1f}B",
                f"{first['seconds']:.0f}",
                f"{first['heap'] / MIB:.0f}",
                f"{second['seconds']:.1f}",
                f"{second['since_launch']:.1f}",
                f"{second['heap'] / MIB:.0f}",
            ]
        )
    header = ["Data", "Tokens", "First start, s", "heap, MiB", "Second start, s", "with imports", "heap, MiB"]
    harness.print_table(header, rows)
    shutil.rmtree(folder)
