"""What `hf-clm inspect` needs to know of a run beside its settings. run.json holds it, under "started".

A source may have very many files, so their list lies beside the tokens that it leads to, and run.json names it.
"""

import dataclasses
from pathlib import Path
from typing import NamedTuple, TypeAlias

from hf_clm.data.reading.remembered import RememberedInput
from hf_clm.data.reading.row_names import RowNames
from hf_clm.data.reading.rows import Reading
from hf_clm.data.reading.sources import Source, SourceOutline, Sources
from hf_clm.data.sampling.samples import Mixture, Samples
from hf_clm.errors import RunError, UserError
from hf_clm.job.job import Job
from hf_clm.system import disk, urls
from hf_clm.system.types import JsonObject

Stamp: TypeAlias = list[int] | str | None  # A local file's, a remote one's, or none.


class RememberedSources(NamedTuple):
    sources: Sources
    stamps: dict[str, Stamp]  # Of each file as the run started, by its label.


def of_job(job: Job) -> JsonObject:
    inputs_file = _remember_sources(job)
    return {
        "directory": str(Path.cwd()),
        "objects": [key for key in ("model", "tokenizer", "train_dataset") if getattr(job.objects, key) is not None],
        "inputs": inputs_file,
        "trusts_remote_code": job.model.options.trust_remote_code,
        "can_be_inspected": job.objects.train_dataset is None or inputs_file is not None,
    }


def remembered_sources(started: JsonObject) -> RememberedSources | None:
    """None for a stream, for a run of an earlier release, and once the cache has been cleared."""
    try:
        path = Path(started["inputs"])
        stored = disk.read_json(path)
    except (KeyError, TypeError, OSError, ValueError):
        return None
    if disk.digest_of(stored) != path.stem:
        return None
    root = path.parent.parent
    sources = Sources(
        train=[_source_from_json(source, root) for source in stored["train"]],
        evaluation=[_source_from_json(source, root) for source in stored["evaluation"]],
    )
    return RememberedSources(sources, stamps=stored["stamps"])


def stamp_of(label: str) -> Stamp:
    """It tells cheaply that a file has not been edited. None if the file is gone, or cannot be reached."""
    try:
        if urls.is_url(label):
            return urls.stamp_of(urls.data_path(label))
        status = Path(label).stat()
    except (OSError, UserError, RunError):
        return None
    return [status.st_size, status.st_mtime_ns]


def _remember_sources(job: Job) -> str | None:
    """The file that lists them, unless they are streamed, are tokens already, or the token store is read-only."""
    dataset = job.data.train
    if not isinstance(dataset, Samples | Mixture):
        return None
    train = dataset.sources if isinstance(dataset, Mixture) else [dataset]
    evaluation = [job.data.evaluation[outline.name] for outline in job.outlines.evaluation]
    if not all(samples.corpus.places.inputs for samples in train + evaluation):
        return None
    inputs = [item for samples in train + evaluation for item in samples.corpus.places.inputs]
    stored = {
        "train": [_source_to_json(*pair) for pair in zip(job.outlines.train, train, strict=True)],
        "evaluation": [_source_to_json(*pair) for pair in zip(job.outlines.evaluation, evaluation, strict=True)],
        "stamps": {item.label: stamp_of(item.label) for item in inputs if item.names.is_file},
    }
    path = inputs[0].store.parent.absolute() / "inputs" / f"{disk.digest_of(stored)}.json"
    try:
        path.parent.mkdir(exist_ok=True)
        disk.write_json(path, stored, indent=None)
    except OSError:
        return None
    return str(path)


def _source_to_json(outline: SourceOutline, samples: Samples) -> JsonObject:
    inputs = samples.corpus.places.inputs
    return {
        **dataclasses.asdict(outline),
        "store": inputs[0].store.name,
        "inputs": [{"names": dataclasses.asdict(item.names), "fingerprint": item.digest} for item in inputs],
    }


def _source_from_json(stored: JsonObject, root: Path) -> Source:
    store = root / stored["store"]
    columns = tuple(tuple(pair) for pair in stored["reading"]["columns"])
    return Source(
        name=stored["name"],
        label=stored["label"],
        inputs=[RememberedInput(RowNames(**item["names"]), item["fingerprint"], store) for item in stored["inputs"]],
        reading=Reading(**{**stored["reading"], "columns": columns}),
        weight=stored["weight"],
        is_new_shape=stored["is_new_shape"],
    )
