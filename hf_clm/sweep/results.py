"""What a sweep leaves at its end: the ranked table, the best settings as a file, and the report."""

import os
import shlex
from pathlib import Path

from hf_clm.config.args_file import to_json_value
from hf_clm.config.registry import SECRETS
from hf_clm.errors import UserError, first_line
from hf_clm.report.page import render_report
from hf_clm.report.scores import is_score
from hf_clm.report.status_table import status_table
from hf_clm.report.study import read_study
from hf_clm.sweep.request import described
from hf_clm.sweep.trials import Trials
from hf_clm.system import console, disk, sweep_record
from hf_clm.system.sweep_record import BEST_SETTINGS, SweepRecord, Trial
from hf_clm.system.unrecorded import is_report

_REPORT = "report.html"


def refuse_collisions(folder: Path, stored: SweepRecord | None) -> None:
    """A file of best settings that the user has edited since is no obstacle. It just stays as it is."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise UserError(f"{existing} is a file, and a sweep needs a folder for its trials. Choose another output_dir.")
    if os.path.lexists(folder / "run.json"):
        raise UserError(f"{folder} holds a run, and a sweep needs a folder for its trials. Choose another output_dir.")
    if os.path.lexists(folder / BEST_SETTINGS) and not (stored and stored.best_digests):
        raise _collision(folder / BEST_SETTINGS)
    if os.path.lexists(folder / _REPORT) and not is_report(folder / _REPORT):
        raise _collision(folder / _REPORT)


def _collision(path: Path) -> UserError:
    return UserError(
        f"this sweep would overwrite {path}, which it did not write. Move that away, or choose another output_dir."
    )


def show_and_write(trials: Trials, record: SweepRecord) -> Trial | None:
    """Returns the best trial, if any has finished with a score."""
    folder = trials.folder
    study = read_study([folder])
    console.say(f"\n{status_table(study)}")
    finished = {folder / trial.name: trial for trial in trials.all if trial.state == "finished"}
    winner = next((entry for entry in study.entries if entry.score and entry.run.folder in finished), None)
    best = finished[winner.run.folder] if winner else None

    rows = []
    if winner and winner.score and best:
        text = f"{folder / best.name}, with {described(best.values)}"
        if winner.score.step < winner.run.step and is_score(record.metric):
            text += f"\nIts best score was at step {winner.score.step:,} of {winner.run.step:,}."
        rows.append(("Best", text))
        if _write_best_settings(trials, best, record):
            rows.append(("Train it", _command_for(trials, best)))
    if _write_report(folder):
        rows.append(("Report", str(folder / _REPORT)))
    console.table("Result", rows)
    return best


def _write_best_settings(trials: Trials, best: Trial, record: SweepRecord) -> bool:
    """They name no folder, so that training with them starts a run of its own and leaves the trial as it is."""
    path = trials.folder / BEST_SETTINGS
    if os.path.lexists(path) and not sweep_record.holds_own_best_settings(trials.folder, record):
        console.warn(f"{path} has been edited, and is left as it is. Move it away to get the best settings there.")
        return False
    given = trials.settings_of(best).given
    stated = {key: to_json_value(value) for key, value in given.items() if key not in (*SECRETS, "output_dir")}
    text = disk.to_json(stated, indent=2) + "\n"
    if disk.digest_of(text) not in record.best_digests:  # It is entered first, so that a kill leaves the record right.
        record.best_digests.append(disk.digest_of(text))
        sweep_record.write(trials.folder, record)
    disk.write_text(path, text)
    return True


def _command_for(trials: Trials, best: Trial) -> str:
    launch = "hf-clm train"
    if trials.request.needs_launcher(trials.settings_of(best)):
        launch = f"torchrun --nproc_per_node {trials.request.options.sweep_processes} -m hf_clm.run"
    return f"{launch} {shlex.quote(str(trials.folder / BEST_SETTINGS))}"


def _write_report(folder: Path) -> bool:
    path = folder / _REPORT
    if os.path.lexists(path) and not is_report(path):
        console.warn(f"{path} is no report of hf-clm's, and is left as it is.")
        return False
    try:
        disk.write_text(path, render_report([folder]))
    except Exception as error:  # The trials are safe, and must not look lost for the sake of a chart.
        console.warn(f"{path} was not written: {first_line(error)}.")
        return False
    return True
