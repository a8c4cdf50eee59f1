"""What a job reads, and the names that it may write in its folder."""

from collections.abc import Iterable
from pathlib import Path

from hf_clm.checkpoints import collisions
from hf_clm.checkpoints.resume import Start
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.job.job import Job
from hf_clm.system.run_files import LOG_HISTORY, MANIFEST, MODEL_CARD, RECORDS, TRAINER_STATE, is_result

_EVERY_RUNS_RECORDS = ("run.json", "passes.json", "ledger.json", "metrics.jsonl", "report.html")
_EVERY_RUNS_RESULTS = (TRAINER_STATE, "all_results.json", "train_results.json")
_EVERY_MODELS_FILES = ("config.json", "model.safetensors", MODEL_CARD, MANIFEST)


def run_folder(job: Job) -> RunFolder:
    return RunFolder(job.folder, reads=_inputs(job))


def _inputs(job: Job) -> dict[Path, str]:
    """Each file that the job reads, with the key that names it."""
    options = job.model.options
    locations = [
        ("chat_template", options.chat_template),
        ("config_name", options.config_name),
        ("tokenizer_name", options.tokenizer_name),
        ("model_name_or_path", options.model_name_or_path),
        ("model_name_or_path", job.model.adapter),
        ("adapter_name_or_path", str(job.model.continued.folder) if job.model.continued else None),
    ]
    if isinstance(peft_config := job.settings.get("peft_config"), str):
        locations.append(("peft_config", peft_config))
    if job.objects.model is not None:
        locations.append(("the model", job.model.config.name_or_path))

    inputs = dict.fromkeys(job.data_files, "data")
    for key, location in locations:
        if location:
            inputs |= dict.fromkeys(_model_files_at(Path(location).expanduser()), key)
    if isinstance(job.args.resume_from_checkpoint, str):
        checkpoint = Path(job.args.resume_from_checkpoint).expanduser()
        inputs |= dict.fromkeys(checkpoint.rglob("*"), "resume_from_checkpoint")
    return inputs


def _model_files_at(path: Path) -> list[Path]:
    """A name on the hub gives none."""
    if path.is_dir():  # It may be a run folder, whose records and results are not files of its model.
        return [file for file in path.iterdir() if file.name not in RECORDS and not is_result(file.name)]
    return [path] if path.is_file() else []


def refuse_collisions(job: Job, folder: RunFolder, start: Start, *, more_names: Iterable[str] = ()) -> None:
    """Raise if training from `start` would overwrite an input, or a file that is not the run's."""
    args = job.args
    if start.is_new_run:
        folder.refuse_to_remove_inputs()
    names = [*_EVERY_RUNS_RECORDS, *_EVERY_RUNS_RESULTS, *_EVERY_MODELS_FILES, *more_names]
    if not holds_edited_settings(folder):
        names.append("args.json")
    if job.data.evaluation or job.request.tasks:
        names.append("eval_results.json")
    if args.sample_prompts or folder.written().owns("samples.jsonl"):
        names.append("samples.jsonl")
    if args.profile_steps:
        names += [f"profile/trace-rank{rank}.json" for rank in range(job.recipe.processes)]
    if job.recipe.saves_automatically or args.save_strategy != "no":
        names.append(f"{LOG_HISTORY}/0.json")  # Their names are checksums, so only their folder's can be taken.
    if job.model.options.trains_adapters:
        names.append("adapter")

    if start.copies_trunk:
        names.append(f"checkpoint-{start.step}")
    names += collisions.numbered_ahead(folder.path, args, job.recipe, job.workload, first_step=start.step)
    names += collisions.weights_in(folder.path)
    names += collisions.foreign_scratch(folder.written())
    folder.refuse_collisions(names)


def holds_edited_settings(folder: RunFolder) -> bool:
    """A run's args.json is there to be edited and passed back. It is the user's from then on, and no obstacle."""
    written = folder.written()
    path = folder.path / "args.json"
    is_changed = written.knows("args.json") and path.is_file() and not written.owns("args.json")
    return is_changed and b'"_format_version"' in path.read_bytes()
