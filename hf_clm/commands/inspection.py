"""The work of `hf-clm inspect`. `arguments` are the run or the settings on its command line."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hf_clm.commands import ranking, sample_choice, sample_scores, sample_view
from hf_clm.commands.ranking import Findings
from hf_clm.commands.replayed_run import ReplayedRun
from hf_clm.commands.row_finder import RowFinder
from hf_clm.commands.run_directory import directory_of, working_in
from hf_clm.commands.sample_choice import Choice
from hf_clm.commands.stored_run import StoredRun, loadable_folder, models_in, refuse_mistaken_path
from hf_clm.errors import UserError
from hf_clm.job.job import Job
from hf_clm.system import console


@dataclass(frozen=True)
class Scoring:
    model: str | None  # None leaves the choice to us.


def findings(arguments: Sequence[str], choice: Choice, scoring: Scoring | None) -> Findings:
    users_directory = Path.cwd()
    if arguments and not arguments[0].startswith("-"):
        refuse_mistaken_path(Path(arguments[0]).expanduser())
    if not names_a_folder(arguments):
        job = sample_choice.job_to_inspect(arguments)
        return _findings(job, None, choice, scoring, RowFinder(job.model.tokenizer, users_directory))

    named, *flags = arguments
    folder = Path(os.path.abspath(os.path.expanduser(named)))
    run = StoredRun.around(folder)
    if run is None:
        raise UserError(
            f"{named} is neither a run folder nor a checkpoint or export in one. Give a run, or a settings file. "
            "To score with a model that lies elsewhere, add it as --model."
        )
    if run.folder != folder:
        if scoring and scoring.model:
            raise UserError(f"{named} and --model both name the model to score with. Give {run.folder} in its place.")
        scoring = Scoring(str(loadable_folder(folder)))
    elif scoring and scoring.model and os.path.exists(os.path.expanduser(scoring.model)):
        scoring = Scoring(os.path.abspath(os.path.expanduser(scoring.model)))
    with working_in(directory_of(run), flags) as flags_from_there:
        replayed = ReplayedRun.of(run, flags_from_there, with_evaluation=choice.evaluation)
        finder = RowFinder(replayed.job.model.tokenizer, users_directory, has_changed=replayed.has_changed)
        return _findings(replayed.job, replayed, choice, scoring, finder)


def names_a_folder(arguments: Sequence[str]) -> bool:
    return bool(arguments) and os.path.isdir(os.path.expanduser(arguments[0]))


def _findings(
    job: Job, replayed: ReplayedRun | None, choice: Choice, scoring: Scoring | None, finder: RowFinder
) -> Findings:
    run = replayed.run if replayed else None
    # The worst samples of a step are known only once all of them are scored.
    taken = replace(choice, count=None) if scoring and choice.step else choice
    chosen = sample_choice.chosen_samples(job, taken, seek=replayed.seek if replayed else None)
    if run and choice.step:
        _note_fate(run, choice.step)
    views = [sample_view.view_of(each, job.model.tokenizer, finder) for each in chosen]
    result = Findings(samples=views)
    if scoring:
        model = _model_in(scoring.model) if scoring.model else sample_scores.nearest_model(run, job, choice.step)
        losses = sample_scores.token_losses(model, [each.sample for each in chosen], job)
        result = ranking.scored(views, losses, model=_as_seen_from(finder.users_directory, model))
        if choice.step:
            result["samples"] = result["samples"][: choice.count]
    finder.warn()
    return result


def _model_in(name: str) -> str:
    """A run folder stands for its latest model."""
    models = models_in(Path(name).expanduser())
    return str(list(models.values())[-1]) if models else name


def _as_seen_from(directory: Path, model: str) -> str:
    return str(Path(model).relative_to(directory)) if Path(model).is_relative_to(directory) else model


def _note_fate(run: StoredRun, step: int) -> None:
    if step in run.record.get("passed_over", []):
        console.note(f"a rollback has omitted step {step:,}. These are the samples that it was to train on.")
    elif step in run.ledger.get("train", {}).get("skipped_steps", []):
        console.note(f"step {step:,} was skipped, so these samples have not changed the weights.")
