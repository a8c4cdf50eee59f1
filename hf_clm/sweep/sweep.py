"""A sweep on one page: check every trial → run them → rank them."""

import contextlib
import functools
import multiprocessing.connection
import os

from hf_clm.callbacks.stop_signal import EXIT_STATUS
from hf_clm.checkpoints import lock, write_errors
from hf_clm.config import launch
from hf_clm.errors import RunError, UserError
from hf_clm.report.scores import Metric
from hf_clm.sweep import checking, placement, plan, results
from hf_clm.sweep.checking import Candidate
from hf_clm.sweep.crew import Crew
from hf_clm.sweep.mirror import SweepMirror
from hf_clm.sweep.placement import Slot
from hf_clm.sweep.request import SweepRequest, described
from hf_clm.sweep.running import Runner, Station
from hf_clm.sweep.space import Range
from hf_clm.sweep.stopping import Stop
from hf_clm.sweep.trials import Trials
from hf_clm.sweep.worker import POLL_SECONDS
from hf_clm.system import console, sweep_record
from hf_clm.system.sweep_record import SweepRecord


def sweep(request: SweepRequest, *, started: float, retry_failed: bool = False, only_check: bool = False) -> int:
    """Returns the exit status. `started` is a `time.time()`, from which max_minutes count."""
    folder = request.folder
    slots = _slots(request)
    minutes = request.shared.get("max_minutes")
    stop = Stop(deadline=started + 60 * minutes if minutes else None)

    with contextlib.ExitStack() as stack:
        # A new sweep touches its folder only once the checks have passed.
        mirror = SweepMirror(request.shared, folder) if request.shared.get("mirror_to") else None
        mirrored = mirror.later_record() if mirror else None
        is_locked = (mirrored or sweep_record.read(folder)) is not None and not only_check
        if is_locked:
            stack.enter_context(lock.locked(folder))
        if mirror and mirrored and only_check:
            console.note(f"the sweep has got further in {mirror.storage}, and will go on from there.")
        elif mirror and mirrored:
            results.refuse_collisions(folder, mirrored)
            mirror.fetch(mirrored)
        stored = sweep_record.read(folder)
        results.refuse_collisions(folder, stored)
        trials = Trials(request, stored, retry_failed=retry_failed)

        stations = [Station(slot) for slot in slots[: request.trial_count]]
        for station in stations:
            stack.callback(station.close)
            if not only_check:
                station.prepare_crew()
        metric = _check(trials, slots[0])
        plan.show(trials, metric, slots=[station.slot for station in stations], mirror=mirror)
        if only_check:
            console.say("The sweep is ready to start.")
            return 0

        if not is_locked:
            stack.enter_context(lock.locked(folder))
            if sweep_record.read(folder) is not None:
                raise UserError(f"another sweep has just used {folder}. Run the same command to go on from there.")
        record = _record(trials, metric, stored)
        runner = Runner(trials, record, stations, stop)
        try:
            sweep_record.write(folder, record)
            with stop.listening():
                runner.run()
            return _end_with_mirror(runner, mirror) if mirror else _end(runner)
        except OSError as error:
            if not write_errors.is_out_of_space(error):
                raise
            raise write_errors.write_error(folder, error) from error


def _slots(request: SweepRequest) -> list[Slot]:
    if "LOCAL_RANK" in os.environ or launch.world_size() > 1:
        raise UserError("a sweep starts its own processes. Run it without a launcher, and set sweep_processes.")
    is_on_cpu = all(request.settings_of(swept).get("use_cpu") for swept in request.foreseen)
    return placement.slots(request.options, gpus=[] if is_on_cpu else placement.visible_gpus())


def _check(trials: Trials, slot: Slot) -> Metric:
    """Raises what the checks find."""
    request = trials.request
    task = functools.partial(
        checking.check,
        candidates=_candidates(trials),
        processes=slot.processes,
        overwrite_cache=bool(request.shared.get("overwrite_cache")),
        prunes=request.prunes,
        is_grid=request.is_grid,
    )
    with contextlib.closing(Crew(Slot(slot.gpus[:1], processes=1))) as crew:
        crew.assign(task, log=None, as_ranks=False)
        messages: list[object] = []
        status = None
        while status is None:
            multiprocessing.connection.wait(crew.waitables(), POLL_SECONDS)
            status = crew.status()
            messages += crew.messages()
    if crew.failure and crew.failure.is_users_mistake:
        raise UserError(crew.failure.message)
    if not messages or not isinstance(messages[0], Metric):
        cause = crew.failure.message if crew.failure else f"its process ended with status {status}"
        raise RunError(f"preparing the trials failed: {cause}")
    return messages[0]


def _candidates(trials: Trials) -> list[Candidate]:
    """The trials with a score come first, so that a changed setting is found before anything is tokenized for it."""
    request = trials.request
    candidates = []
    for trial in trials.all:
        if trial.state in ("finished", "pruned"):
            candidates.append(Candidate(described(trial.values), trials.settings_of(trial), is_scored=True))
    for trial in trials.wanted:
        # Values that Optuna chose and that are refused fail again, without holding up the others.
        if trial.state == "started" or (trial.state == "waiting" and request.is_grid):
            settings, has_begun = trials.settings_of(trial), trial.state == "started"
            candidates.append(Candidate(described(trial.values), settings, is_scored=False, has_begun=has_begun))
    if not request.is_grid or not candidates:
        for swept in request.foreseen:
            settings = request.settings_of_trial(trials.free_name(), swept)
            candidates.append(Candidate(described(swept), settings, is_scored=False))
    return candidates


def _record(trials: Trials, metric: Metric, stored: SweepRecord | None) -> SweepRecord:
    return SweepRecord(
        metric=metric.name,
        greater_is_better=metric.greater_is_better,
        keys=trials.keys,
        log_keys=[each.key for each in trials.request.space if isinstance(each.span, Range) and each.span.log],
        trials=trials.all,
        best_digests=stored.best_digests if stored else [],
    )


def _end_with_mirror(runner: Runner, mirror: SweepMirror) -> int:
    cause = runner.stop.cause()
    # After a signal there may be no time for the trials that ended earlier.
    lack = mirror.send_what_is_left(runner.trials.all if cause in (None, "max_minutes") else [])
    if lack:
        console.warn(f"{lack} Run the same command again to send it.")
    status = _end(runner, mirror)
    if lack and not cause:
        raise RunError(f"the sweep is finished, but its mirror {mirror.storage} is not whole.")
    return status


def _end(runner: Runner, mirror: SweepMirror | None = None) -> int:
    left = runner.trials_to_start + len(runner.stopped_trials)
    outlook = f"with {console.plural(left, 'trial')} left. Run the same command to continue."
    cause = runner.stop.cause()
    if left and cause:
        if cause == "max_minutes" and runner.trials.all:  # After a signal there may be no time for the report.
            results.show_and_write(runner.trials, runner.record)
        console.say(f"Stopped by {cause}, {outlook}")
        return EXIT_STATUS[cause]

    best = results.show_and_write(runner.trials, runner.record)
    if mirror and best:
        mirror.fetch_result(best)
    if failed := [trial for trial in runner.trials.wanted if trial.state == "failed"]:
        console.say(f"{console.plural(len(failed), 'trial')} failed. To try again, add --retry_failed.")
    if left:
        raise RunError(f"a signal stopped {', '.join(runner.stopped_trials)}, so the sweep ends {outlook}")
    if best is None:
        raise RunError(f"no trial has finished with a finite {runner.metric.name}, so none is the best.")
    return 0
