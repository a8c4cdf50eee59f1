"""Reading all the runs and sweeps in the folders that the user names, and giving each run a name."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from hf_clm.errors import UserError, first_line
from hf_clm.report.finding import folders_below, is_run
from hf_clm.report.records import Run, read_run
from hf_clm.report.states import State
from hf_clm.system import console, sweep_record
from hf_clm.system.sweep_record import SweepRecord, Trial

_ADVICE = "Give a run's folder, or a folder with runs below it."


def read_folders(
    folders: Sequence[Path], *, all_of_training: bool, within_runs: bool
) -> tuple[list[Run], list[SweepRecord]]:
    """Without `within_runs`, a folder that is a run stands for that run alone, and not also for those inside it."""
    runs: dict[str, Run] = {}  # by real path, since links and overlapping folders lead to a run twice
    sweeps: list[SweepRecord] = []
    without_runs = []
    for top in folders:
        found = list(_runs_and_trials(top, sweeps, within_runs=within_runs))
        if not found:
            without_runs.append(str(top))
        for folder, trial in found:
            name = _name(folder, top, is_only_top=len(folders) == 1)
            if os.path.realpath(folder) not in runs:
                runs[os.path.realpath(folder)] = _read(folder, name, trial, all_of_training=all_of_training)
    if not runs:
        raise UserError(f"no run of hf-clm is in {', '.join(without_runs)}. {_ADVICE}")
    if without_runs:  # A pattern such as runs/* also matches files and other folders.
        console.warn(f"no run is in {', '.join(without_runs)}.")
    names = [run.name for run in runs.values()]
    if len(set(names)) < len(names):
        for run in runs.values():
            run.name = str(run.folder)
    return list(runs.values()), sweeps


def _runs_and_trials(top: Path, sweeps: list[SweepRecord], *, within_runs: bool) -> Iterator[tuple[Path, Trial | None]]:
    """Each sweep on the way is added to `sweeps`. Its trials count even where they have no folder."""
    if not _is_folder(top):
        return
    if is_run(top):
        yield top, _trial_in(top.resolve())
        if not within_runs:
            return
    for folder in folders_below(top):
        if is_run(folder):
            yield folder, _trial_in(folder.resolve()) if folder.is_symlink() else None
        if sweep := sweep_record.read(folder):
            sweeps.append(sweep)
            for trial in sweep.trials:
                yield folder / trial.name, trial


def _trial_in(folder: Path) -> Trial | None:
    """Only the sweep's record knows that a trial was pruned."""
    sweep = sweep_record.read(folder.parent)
    trials = sweep.trials if sweep else []
    return next((trial for trial in trials if trial.name == folder.name), None)


def _is_folder(path: Path) -> bool:
    try:
        os.scandir(path).close()
    except NotADirectoryError:
        return False
    except OSError as error:
        raise UserError(f"cannot read the folder {path}: {error.strerror}. {_ADVICE}") from error
    return True


def _name(folder: Path, top: Path, *, is_only_top: bool) -> str:
    if is_only_top and folder != top:
        return str(folder.relative_to(top))
    return str(Path(os.path.abspath(top)).name / folder.relative_to(top))


def _read(folder: Path, name: str, trial: Trial | None, *, all_of_training: bool) -> Run:
    if trial is not None and not is_run(folder):
        run = Run(name, folder, State.WAITING)
    else:
        try:
            run = read_run(folder, name, all_of_training=all_of_training)
        except (OSError, UserError) as error:  # One run that cannot be read must not hide the others.
            run = Run(name, folder, State.UNREADABLE, cause=first_line(error))
    if trial is not None:
        _add_verdict_of_sweep(run, trial)
    return run


def _add_verdict_of_sweep(run: Run, trial: Trial) -> None:
    run.swept = trial.values
    if trial.state == "pruned" and run.state != State.RUNNING:
        run.state = State.PRUNED
        run.cause = None
    # A failed trial may have been trained by hand since.
    elif trial.state == "failed" and run.state not in (State.RUNNING, State.FINISHED, State.STOPPED_EARLY):
        run.state = State.FAILED
        run.cause = trial.error or run.cause
