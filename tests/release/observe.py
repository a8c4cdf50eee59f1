"""Facts about whichever hf_clm is importable, read through its public names and stored files only.

record.py stored what each release gave, and the tests ask the present code for the same facts. So a change here must
not change what an old release would give.
"""

import contextlib
import dataclasses
import enum
import gzip
import hashlib
import inspect
import io
import itertools
import json
import math
import os
import re
import shutil
from pathlib import Path
from unittest import mock

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from transformers import AutoModelForCausalLM, TrainerCallback, TrainingArguments

import hf_clm
from hf_clm.cli import main

HERE = Path(__file__).parent
BASE_MODEL = HERE / "format-1-tables" / "base"
INPUTS = HERE / "inputs"
COMMON_SETTINGS = {"model_name_or_path": "base", "cache_dir": "cache", "use_cpu": True, "disable_tqdm": True}
# Times, random ids and the version. Only the presence of these keys is pinned.
VOLATILE_KEY = re.compile(r"runtime|per_second|tracker_id|wandb_id|wandb_owner|hf_clm_version")
STEPS_AT_EACH_END = 3


def copy_inputs():
    """Put the base model and the data in the current folder, so that no setting holds an absolute path."""
    shutil.copytree(BASE_MODEL, "base")
    shutil.copytree(INPUTS, ".", dirs_exist_ok=True)
    for packed in Path().glob("long.*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def as_json(value):
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        return as_json(dataclasses.asdict(value))
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return value


def without_volatile_values(value):
    if isinstance(value, list):
        return [without_volatile_values(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {key: "..." if VOLATILE_KEY.search(key) else without_volatile_values(item) for key, item in value.items()}


# Names


def parameters(function):
    """The parameters that a caller can name, and the defaults that JSON can hold."""
    found = {"positional": [], "keyword": [], "defaults": {}}
    for name, parameter in inspect.signature(function).parameters.items():
        if name == "self" or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        found["keyword" if parameter.kind == parameter.KEYWORD_ONLY else "positional"].append(name)
        if isinstance(parameter.default, bool | int | float | str | None):
            found["defaults"][name] = parameter.default
    return found


def own_fields(public_class):
    """In order, and without Trainer's, which vary with the version of transformers."""
    names = [field.name for field in dataclasses.fields(public_class) if field.init and not field.kw_only]
    if issubclass(public_class, TrainingArguments):
        inherited = [field.name for field in dataclasses.fields(TrainingArguments) if field.init]
        assert names[: len(inherited)] == inherited
        return names[len(inherited) :]
    return names


def output_of(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            status = main(list(arguments))
        except SystemExit as stop:  # argparse ends --help this way
            status = stop.code
    assert status == 0
    return output.getvalue()


def own_flags(command):
    options = output_of(command, "--help").partition("\noptions:\n")[2]
    declarations = re.findall(r"^  (-.*?)(?:  |$)", options, re.MULTILINE)
    return sorted(re.findall(r"--?[a-z][\w-]*", " ".join(declarations)))


# Arguments


def field_values(args):
    return {field.name: as_json(getattr(args, field.name)) for field in dataclasses.fields(args)}


def settled_arguments(given):
    with mock.patch.dict(os.environ):
        return field_values(hf_clm.ClmTrainingArguments(**{"use_cpu": True, **given}))


def arguments_of_a_trainer(given):
    """What becomes of plain TrainingArguments. Their default for disable_tqdm follows the log level, so it is given."""
    with mock.patch.dict(os.environ):
        args = TrainingArguments(**{"use_cpu": True, "disable_tqdm": True, **given})
        rows = NumberedRows(64)
        model = AutoModelForCausalLM.from_pretrained(BASE_MODEL)
        return field_values(hf_clm.ClmTrainer(model, args, train_dataset=rows, eval_dataset=rows).args)


def training_rows(given):
    """A few rows of `trainer.train_dataset`."""
    dataset = hf_clm.train({**COMMON_SETTINGS, "output_dir": "out", "max_steps": 1, **given}).train_dataset
    rows = [dataset[index] for index in (0, 1, 9)]
    return [{column: np.asarray(values).tolist() for column, values in row.items()} for row in rows]


# A run up to its first step


class _Started(Exception):
    pass


class _EndAtTheStart(TrainerCallback):
    def __init__(self, look):
        self.look, self.result = look, None

    def on_train_begin(self, args, state, control, train_dataloader, **kwargs):
        self.result = self.look(args, train_dataloader)
        raise _Started


def at_the_start(given, look):
    """Begin a run, and return `look(args, train_dataloader)` in place of training."""
    settings = {**COMMON_SETTINGS, "fast": False, **given}
    objects = _objects(settings)
    callback = _EndAtTheStart(look)
    with contextlib.suppress(_Started):
        hf_clm.train(settings, callbacks=[callback], **objects)
    return callback.result


def _objects(settings):
    """The key `objects` stands for what JSON cannot hold. It is replaced here by the objects that it names."""
    wanted = settings.pop("objects", [])
    objects = {}
    if "model" in wanted:
        objects["model"] = AutoModelForCausalLM.from_pretrained(settings.pop("model_name_or_path"))
    if "list" in wanted:
        objects["train_dataset"] = read_lines(settings.pop("train_file"))
    if "Dataset" in wanted:
        objects["train_dataset"] = datasets.Dataset.from_list(read_lines(settings.pop("train_file")))
    if "IterableDataset" in wanted:
        table = datasets.Dataset.from_list(read_lines(settings.pop("train_file")))
        objects["train_dataset"] = table.to_iterable_dataset()
    return objects


def default_folder(given):
    """The run's folder and its identity."""
    folder = at_the_start(given, lambda args, loader: Path(args.output_dir))
    return folder.as_posix(), read_json(folder / "run.json")["identity"]


def token_store(given):
    """The store's name, what it says of itself, the keys under which it holds the files, and the tokens' digest."""
    _, identity = default_folder({"per_device_train_batch_size": 1, "max_steps": 1, **given})
    (description,) = Path("cache/hf-clm").glob("tokens-*/*/store.json")
    store = description.parent
    found = {
        "store": store.relative_to("cache/hf-clm").as_posix(),
        "store.json": read_json(description),
        "training data": identity["training data"],
    }
    if "objects" not in given:  # the key of an object is a hash of its pickle, which varies with the libraries
        indexes = "".join(index.read_text() for index in store.glob("part-*.json"))
        found["inputs"] = sorted(set(re.findall(r'"input": ?"([^"]+)"', indexes)))
    return found


# The order of samples


class NumberedRows:
    """Rows of unequal length that begin with their own index, as three digits of base 256."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"input_ids": [*int(index).to_bytes(3, "big"), *[1] * (index * index % 11)]}


def _rows_in(batches):
    """Every row of these batches as a list of ids, without its padding."""
    rows = []
    for batch in batches:
        for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True):
            rows.append(ids[labels != -100].tolist())
    return rows


def _digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def order_of_rows(size, epochs, given):
    """For each epoch: its length, the first samples, and a digest of all samples, or of both ends of a long epoch."""
    args = hf_clm.ClmTrainingArguments("out", use_cpu=True, fast=False, **given)
    trainer = hf_clm.ClmTrainer(AutoModelForCausalLM.from_pretrained(BASE_MODEL), args, None, NumberedRows(size))
    loader, found = trainer.get_train_dataloader(), []
    for epoch in epochs:
        loader.set_epoch(epoch)
        if size <= 5000:
            batches = list(loader)
        else:
            batches_at_each_end = STEPS_AT_EACH_END * args.gradient_accumulation_steps
            last_steps = trainer.get_resumed_dataloader(loader, len(loader) - batches_at_each_end)
            batches = [*itertools.islice(loader, batches_at_each_end), *last_steps]
        indices = [int.from_bytes(bytes(row[:3]), "big") for row in _rows_in(batches)]
        found.append({"batches": len(loader), "first": indices[:6], "digest": _digest(indices)})
    return found


def write_random_ids(path, documents, length):
    ids = np.random.RandomState(documents).randint(1, 300, documents * length, dtype=np.int16)
    offsets = np.arange(documents + 1, dtype=np.int32) * length
    pq.write_table(pa.table({"input_ids": pa.ListArray.from_arrays(offsets, ids)}), path, compression="none")


def write_large_inputs():
    """In blocks of 2, large.parquet has just over 10 million samples."""
    write_random_ids("large.parquet", documents=10_100, length=1999)
    write_random_ids("small.parquet", documents=30, length=1999)


def inspected_samples(folder, step):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["inspect", str(folder), "--step", str(step), "--json"]) == 0
    return [[sample["index"], *sample["input_ids"]] for sample in json.loads(output.getvalue())["samples"]]


def order_of_a_run(given, epochs, random_ids=()):
    """For each epoch of a run: its length, and a digest of the tokens of its first 100 batches."""
    for path, documents, length in random_ids:
        write_random_ids(path, documents, length)

    def look(args, loader):
        found = []
        for epoch in epochs:
            loader.set_epoch(epoch)
            found.append({"batches": len(loader), "digest": _digest(_rows_in(itertools.islice(loader, 100)))})
        return found

    return at_the_start({"output_dir": "out", **given}, look)


# What a run stores


class SpoilGradient(TrainerCallback):
    """Makes the gradient of one step NaN, once."""

    def __init__(self, step):
        self.step, self.hook = step, None

    def on_step_begin(self, args, state, control, model, **kwargs):
        if self.hook is not None:
            self.hook.remove()
        elif state.global_step + 1 == self.step:
            norm = next(weight for weight in reversed(list(model.parameters())) if weight.ndim == 1)
            self.hook = norm.register_hook(lambda gradient: gradient * math.nan)


def stored_state(folder):
    return read_json(Path(folder, "trainer_state.json"))["stateful_callbacks"]["hf_clm"]


def outcome(folder, last_step):
    """The logs of a finished run, and the state in its last checkpoint."""
    found = {
        "metrics.jsonl": read_lines(Path(folder, "metrics.jsonl")),
        "state": stored_state(Path(folder, f"checkpoint-{last_step}")),
    }
    return without_volatile_values(found)


def records(given):
    """What is stored by a run that skips a step, ends, and is then made longer, and what `eval --json` says of it."""
    settings = {**COMMON_SETTINGS, "output_dir": "out", **given}
    with mock.patch.dict(os.environ, WANDB_MODE="disabled"):
        hf_clm.train(settings, max_steps=3, callbacks=[SpoilGradient(step=2)])
        first_manifest = xxhash.xxh3_128_hexdigest(Path("out/manifest.json").read_bytes())
        hf_clm.train(settings, max_steps=5)
    found = outcome("out", last_step=5)
    found["files"] = {path.relative_to("out").as_posix(): True for path in sorted(Path("out").glob("*"))}
    found["files of a checkpoint"] = {path.name: True for path in sorted(Path("out/checkpoint-5").iterdir())}
    for name in ("args.json", "run.json", "ledger.json", "train_results.json", "eval_results.json", "all_results.json"):
        found[name] = read_json(Path("out", name))
    # The digest covers the weights, whose last bits vary with the processor.
    finished_before = found["run.json"]["finished_before"]
    finished_before["manifest"] = finished_before["manifest"] == first_manifest
    found["manifest.json"] = read_json("out/checkpoint-5/manifest.json")
    # These hold the files' sizes and checksums, which vary with the libraries.
    found["manifest.json"]["files"] = {name: {} for name in found["manifest.json"]["files"]}
    found["samples.jsonl"] = [sorted(line) for line in read_lines("out/samples.jsonl")]
    found["eval --json"] = json.loads(output_of("eval", "out", "--validation_file", "held.jsonl", "--json"))
    return without_volatile_values(found)
