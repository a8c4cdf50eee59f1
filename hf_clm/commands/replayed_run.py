"""A stored run's samples in their order, made again from its folder. Nothing is written there."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from hf_clm.checkpoints import catalog, identity
from hf_clm.checkpoints.branch import Branch
from hf_clm.checkpoints.state import stored_run_state
from hf_clm.commands.stored_run import (
    EVALUATION_SOURCES,
    KEYS_OF_TRAINING_DATA,
    TRAINING_SOURCES,
    TRLS_WAY_OF_READING,
    StoredRun,
    models_in,
)
from hf_clm.config import launch
from hf_clm.config.arguments import DataArguments
from hf_clm.config.flags import split
from hf_clm.config.layer import Layer, kind_of_key
from hf_clm.config.settings import Settings, from_python
from hf_clm.config.trl_meanings import Translation
from hf_clm.data.reading.remembered import NotStored
from hf_clm.data.sampling.stream import Stream
from hf_clm.errors import UserError, raise_all
from hf_clm.job import start_record
from hf_clm.job.continuing import continued_job
from hf_clm.job.earlier_runs import EarlierRun
from hf_clm.job.job import Job
from hf_clm.job.materials import MaterialsLoader
from hf_clm.job.request import Objects, read_request
from hf_clm.job.start_record import RememberedSources
from hf_clm.system import console
from hf_clm.system.types import JsonObject

_SAMPLES_READ_QUICKLY = 100_000
_DATA_KEYS = {field.name for field in dataclasses.fields(DataArguments)}
_TOKENIZER_KEYS = (
    "tokenizer_name",
    "train_tokenizer_vocab_size",
    "chat_template",
    "chat_template_path",
    "add_tokens",
    "eos_token",
    "pad_token",
)
_MODEL_KEYS = ("model_name_or_path", "config_name", "model_type", "adapter_name_or_path")
_ORDER_KEYS = ("seed", "data_seed", "train_sampling_strategy", "dataloader_drop_last")
# No key that runs code is among those taken from a folder, nor any that needs the run's hardware.
_KEYS_TAKEN = {
    *_DATA_KEYS,
    *TRLS_WAY_OF_READING,
    *_TOKENIZER_KEYS,
    *_MODEL_KEYS,
    *_ORDER_KEYS,
    *("dataset_streaming", "shuffle_dataset", "use_fast_tokenizer", "use_cpu", "per_device_eval_batch_size"),
} - {"overwrite_cache"}
_ALSO_IN_MODEL_INIT_KWARGS = ("config_overrides", "model_revision", "cache_dir", "dtype")
_KEYS_OF_WHERE_THE_DATA_IS = {*TRAINING_SOURCES, *EVALUATION_SOURCES} - {
    "validation_split_percentage",
    "max_eval_samples",
}


@dataclasses.dataclass
class ReplayedRun:
    run: StoredRun
    job: Job
    remembered: RememberedSources | None  # None where the data itself was read.

    @classmethod
    def of(cls, run: StoredRun, flags: Sequence[str], *, with_evaluation: bool) -> "ReplayedRun":
        """Call it in the run's directory. Raises UserError unless the samples are known to be the run's."""
        if identity.GLOBAL_BATCH not in run.identity:
            raise UserError(f"{run.folder} holds no run that has begun to train. Give the settings file in its place.")
        given = _parsed(flags, run)
        settings = _with_saved_model(run, _settings_of(run, with_evaluation=with_evaluation), given)
        if "validation_file" in given:
            settings["do_eval"] = True
        remembered = None if given.keys() & _DATA_KEYS else start_record.remembered_sources(run.started)
        with launch.planning_for(1):
            job = _job_on_stored_tokens(run, settings, given, remembered) if remembered else None
            if job is None:
                remembered = None
                job = _job_on_the_data(run, settings, given)
        _check_same_samples(run, job, has_own_tokens=remembered is not None)
        if identity.EXTENSIONS in run.identity:
            console.note("these are the samples as hf-clm prepared them, before the run's own Python code saw them.")
        return cls(run, job, remembered)

    def seek(self, samples_before: int) -> None:
        """Spare a stream reading what came before the latest checkpoint that lies before these samples."""
        stream = self.job.data.train
        assert isinstance(stream, Stream)
        positions = [stream.position(samples_before)]
        for checkpoint in catalog.current(self.run.folder, self.run.record):
            if position := stored_run_state(checkpoint.path).get("stream"):
                positions.append(position)
        earlier = [position for position in positions if position["samples"] <= samples_before]
        stream.restore(max(earlier, key=lambda position: position["samples"]))
        distance = samples_before - stream.position(samples_before)["samples"]
        if distance > _SAMPLES_READ_QUICKLY:
            console.note(f"the stream is read through {distance:,} samples first, since no checkpoint lies closer.")

    def has_changed(self, file: str) -> bool:
        """Whether the file may no longer be what the run read."""
        return self.remembered is not None and self.remembered.stamps[file] != start_record.stamp_of(file)


def _parsed(flags: Sequence[str], run: StoredRun) -> JsonObject:
    """A key for one entry, such as train_file.code.path, changes the value that the run had."""
    line = split(flags, kind_of_key, is_settings_file=lambda _path, _key: False)
    if line.file is not None:
        line.problems.append(f"{line.file} is one argument too many. Write a setting as --key value.")
    layer = Layer()
    for flag in line.flags:
        layer.add(flag.name, flag.value, origin=f"--{flag.name}")
    with_entries = {entry.key.partition(".")[0] for entry in layer.entries}
    given = {name: value for name, value in run.given.items() if name in with_entries} | layer.values
    layer.set_entries_in(given, layer.origins)
    raise_all(line.problems + layer.problems)
    return given


def _settings_of(run: StoredRun, *, with_evaluation: bool) -> JsonObject:
    """One process takes the whole global batch, since the order does not depend on how many share it."""
    settings = {key: value for key, value in run.given.items() if key in _KEYS_TAKEN}
    in_effect = run.given | Translation(run.given).implied
    settings |= {key: in_effect[key] for key in _ALSO_IN_MODEL_INIT_KWARGS if in_effect.get(key)}
    evaluates = bool(run.ledger.get("eval", {}).get("sources"))
    if settings.get("validation_file") and not with_evaluation:  # It is not needed, and may be gone.
        settings = _without(settings, EVALUATION_SOURCES)
        evaluates = False
    return settings | {
        "output_dir": str(run.folder),
        "do_train": True,
        "do_eval": evaluates,
        "max_steps": run.identity[identity.STEPS],
        "global_batch_size": run.identity[identity.GLOBAL_BATCH],
    }


def _job_on_stored_tokens(
    run: StoredRun, settings: JsonObject, given: JsonObject, remembered: RememberedSources
) -> Job | None:
    """None if the token store has lost some."""
    sources = remembered.sources
    if not settings["do_eval"]:
        sources = dataclasses.replace(sources, evaluation=[])
    settings = _without(settings, _KEYS_OF_WHERE_THE_DATA_IS)
    if "train_tokenizer_vocab_size" in settings and (saved := _newest_model(run)):
        settings = _without(settings, _TOKENIZER_KEYS) | {"tokenizer_name": saved}
    covered = ["train_file", "validation_file"] if sources.evaluation else ["train_file"]
    try:
        return _job(run, from_python(settings, given, covered), Objects(train_dataset=sources))
    except NotStored:
        return None


def _job_on_the_data(run: StoredRun, settings: JsonObject, given: JsonObject) -> Job:
    if not given.keys().isdisjoint(KEYS_OF_TRAINING_DATA):
        settings = _without(settings, TRAINING_SOURCES)
    elif settings.keys().isdisjoint(KEYS_OF_TRAINING_DATA):
        problem = f"the run in {run.folder} got its data as an object from Python"
        if run.identity.get("streaming"):
            raise UserError(f"{problem} and streamed it, so its samples cannot be found again.")
        raise UserError(f"{problem}, which is needed here. Save the same rows to a file, and give it as --train_file.")
    return _job(run, from_python(settings, given, objects=()), Objects())


def _job(run: StoredRun, settings: Settings, objects: Objects) -> Job:
    """As a resume would make it, but without the checks and warnings of a run that is about to train."""
    loader = MaterialsLoader(dataclasses.replace(read_request(settings, objects), branch=_branch(run, settings)))
    newest_commits = loader.newest_commits()
    if continued := continued_job(loader, newest_commits):
        _, job = continued
        return job
    materials = loader.load(newest_commits | run.identity.get(identity.COMMITS, {}))
    return dataclasses.replace(materials, keeps_former_order=EarlierRun(run.identity).has_former_order).make_job()


def _branch(run: StoredRun, settings: Settings) -> Branch | None:
    record = run.record.get("branch")
    if record is None:
        return None
    tokenizer_json = None
    if settings.get("train_tokenizer_vocab_size") and (saved := _newest_model(run)):
        tokenizer_json = Path(saved, "tokenizer.json").read_text(encoding="utf-8")
    return Branch(record, is_stored=True, is_checked_early=False, tokenizer_json=tokenizer_json)


def _with_saved_model(run: StoredRun, settings: JsonObject, given: JsonObject) -> JsonObject:
    """What the run has saved stands in for a model or a tokenizer that it got from Python, or that is gone."""
    if not given.keys().isdisjoint(_MODEL_KEYS):
        return settings
    names = [settings[key] for key in ("model_name_or_path", "config_name", "tokenizer_name") if key in settings]
    from_the_hub = " ".join(run.identity.get(identity.COMMITS, {}))
    is_gone = any(not Path(name).expanduser().exists() and f" {name}@" not in from_the_hub for name in names)
    was_an_object = settings.keys().isdisjoint(_MODEL_KEYS) or "tokenizer" in run.started.get("objects", ())
    if not is_gone and not was_an_object:
        return settings
    if saved := _newest_model(run):
        replaced = (*_MODEL_KEYS, *_TOKENIZER_KEYS, "config_overrides", "model_revision")
        return _without(settings, replaced) | {"model_name_or_path": saved}
    if was_an_object:
        raise UserError(
            f"the run in {run.folder} got its model or tokenizer as an object from Python, and has saved neither yet. "
            "Try again after its first checkpoint."
        )
    return settings


def _newest_model(run: StoredRun) -> str | None:
    if not catalog.models(run.folder):
        return None
    return str(list(models_in(run.folder).values())[-1])


def _check_same_samples(run: StoredRun, job: Job, *, has_own_tokens: bool) -> None:
    of_settings = identity.of_settings(job.settings, job.args, job.recipe)
    now = job.data.identity | {key: of_settings[key] for key in (*_ORDER_KEYS, identity.GLOBAL_BATCH)}
    if has_own_tokens or not run.identity.get("streaming"):
        del now["tokenizer"]  # Saving one may change its digest, and the tokens themselves are compared.
    changed = identity.differences(run.identity, identity.as_json(now))
    if job.data.identity.get("too_long") != run.identity.get("too_long"):
        changed["too_long"] = "too_long is another"
    if changed:
        raise UserError(
            f"these would not be the samples of the run in {run.folder}: {'; '.join(changed.values())}. "
            "Give the data as the run read it with --train_file, and no setting that changes its samples."
        )


def _without(settings: JsonObject, keys: Sequence[str] | set[str]) -> JsonObject:
    return {key: value for key, value in settings.items() if key not in keys}
