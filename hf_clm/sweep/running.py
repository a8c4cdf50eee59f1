"""Keeping every slot busy with a trial until none is left, or until the sweep is stopped."""

import functools
import multiprocessing.connection
import signal
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hf_clm.callbacks.stop_signal import EXIT_STATUS
from hf_clm.errors import UserError
from hf_clm.report.records import read_run
from hf_clm.report.scores import Metric, score_of
from hf_clm.sweep import training
from hf_clm.sweep.crew import Crew
from hf_clm.sweep.placement import Slot
from hf_clm.sweep.request import described
from hf_clm.sweep.stopping import Stop
from hf_clm.sweep.trials import Trials
from hf_clm.sweep.worker import POLL_SECONDS, STOP_SIGNALS
from hf_clm.system import console, sweep_record
from hf_clm.system.sweep_record import SweepRecord, Trial

if TYPE_CHECKING:
    from hf_clm.sweep.search import Curve

_STATUSES_OF_A_STOP = {*EXIT_STATUS.values(), *(-number for number in (*STOP_SIGNALS, signal.SIGKILL))} - {0}


@dataclass
class Station:
    """A slot, with the trial that runs in it and the processes that are getting ready for the next."""

    slot: Slot
    next_crew: Crew | None = None
    crew: Crew | None = None
    trial: Trial | None = None
    began: float = 0.0

    def prepare_crew(self) -> Crew:
        if self.next_crew is not None and self.next_crew.status() is not None:  # Someone has ended it.
            self.next_crew.close()
            self.next_crew = None
        self.next_crew = self.next_crew or Crew(self.slot)
        return self.next_crew

    def close(self) -> None:
        for crew in (self.crew, self.next_crew):
            if crew is not None:
                crew.close()
        self.crew = self.next_crew = None


class Runner:
    """Each change of a trial's state is written to the record before it is acted on."""

    def __init__(self, trials: Trials, record: SweepRecord, stations: list[Station], stop: Stop) -> None:
        self.trials = trials
        self.request = trials.request
        self.record = record
        self.metric = Metric(record.metric, record.greater_is_better)
        self.stations = stations
        self.stop = stop
        self.queue = [trial for trial in trials.wanted if not trial.has_ended]
        self.left_to_choose = 0 if self.request.is_grid else max(0, self.request.trial_count - len(trials.all))
        self.stopped_trials: list[str] = []  # by name

    @property
    def trials_to_start(self) -> int:
        return len(self.queue) + self.left_to_choose

    def run(self) -> None:
        has_passed_on_stop = False
        while True:
            for station in self.stations:
                while station.crew is None and self.trials_to_start and not self.stop.cause():
                    self._start_next(station)
            crews = [station.crew for station in self.stations if station.crew is not None]
            if not crews:
                return
            if self.stop.is_urgent:
                for crew in crews:
                    crew.kill()
            elif self.stop.cause() and not has_passed_on_stop:
                console.say(f"Stopping for {self.stop.cause()}: each trial finishes its step and saves.")
                has_passed_on_stop = True
                for crew in crews:
                    crew.terminate()
            multiprocessing.connection.wait([each for crew in crews for each in crew.waitables()], POLL_SECONDS)
            for station in self.stations:
                self._attend_to(station)

    # Starting

    def _start_next(self, station: Station) -> None:
        trial = self.queue.pop(0) if self.queue else self._choose()
        if trial is None:
            return
        try:
            settings = self.request.settings_of_trial(trial.name, trial.values)
        except UserError as error:  # Optuna has chosen values that do not go together.
            self._fail(trial, f"with {described(trial.values)}: {error}")
            return
        is_new = trial.state != "started"
        verb = "starts" if is_new else "continues"
        trial.state = "started"
        self._save()
        console.say(f"{trial.name} {verb} on {station.slot}: {described(trial.values)}")

        station.crew, station.next_crew = station.prepare_crew(), None
        station.trial, station.began = trial, time.monotonic()
        task = functools.partial(
            training.train,
            settings=settings,
            is_new=is_new,
            may_be_pruned=self.request.prunes,
            processes_at_once=sum(each.slot.processes for each in self.stations),
        )
        station.crew.assign(task, log=self.trials.log(trial.name), as_ranks=self.request.needs_launcher(settings))
        if self.trials_to_start:
            station.prepare_crew()

    def _choose(self) -> Trial | None:
        from hf_clm.sweep import search

        scores = {}
        for trial in self.trials.all:
            if trial.state == "finished" and (score := self._score(trial)) is not None:
                scores[trial.name] = score
        greater_is_better = self.metric.greater_is_better
        swept = search.suggest(self.request.space, self.trials.all, scores, greater_is_better=greater_is_better)
        if swept is None:
            console.note("no values are left to try, so the sweep has fewer trials than sweep_trials.")
            self.left_to_choose = 0
            return None
        self.left_to_choose -= 1
        return self.trials.add(swept)

    # While a trial runs

    def _attend_to(self, station: Station) -> None:
        crew, trial = station.crew, station.trial
        if crew is None or trial is None:
            return
        status = crew.status()  # It comes first, so that a worker's last message has arrived by then.
        for _question in crew.messages():
            if self._should_prune(trial):
                trial.state = "pruned"
                self._save()
            crew.answer(trial.state != "pruned")
        if status is not None:
            crew.close()
            station.crew = None
            error = crew.failure.message if crew.failure else f"it ended with {_in_words(status)}"
            self._end(trial, status, error=error, seconds=time.monotonic() - station.began)

    def _should_prune(self, trial: Trial) -> bool:
        from hf_clm.sweep import search

        curve = self._curve(trial)
        finished = [self._curve(other) for other in self.trials.all if other.state == "finished"]
        greater_is_better = self.metric.greater_is_better
        return bool(curve.scores) and search.should_prune(curve, finished, greater_is_better=greater_is_better)

    def _curve(self, trial: Trial) -> "Curve":
        from hf_clm.sweep.search import Curve

        run = read_run(self.trials.folder / trial.name, trial.name, all_of_training=False)
        curve = Curve(progress=[], scores=[])
        if run.steps and (series := run.series.get(self.metric.name)):
            for step, score in zip(series.steps, series.values, strict=True):
                if step > run.first_step:
                    curve.progress.append((step - run.first_step) / (run.steps - run.first_step))
                    curve.scores.append(score)
        return curve

    def _score(self, trial: Trial) -> float | None:
        run = read_run(self.trials.folder / trial.name, trial.name, all_of_training=False)
        score = score_of(run, self.metric)
        return score.value if score else None

    # Ending

    def _end(self, trial: Trial, status: int, *, error: str, seconds: float) -> None:
        if status == 0 or trial.state == "pruned":
            if trial.state != "pruned":
                trial.state = "finished"
                self._save()
            score = self._score(trial)
            result = f"no finite {self.metric.name}" if score is None else f"{self.metric.name} {score:.5g}"
            verb = "is pruned" if trial.state == "pruned" else "is finished"
            console.say(f"{trial.name} {verb} after {console.duration(seconds)}, with {result}.")
        elif status in _STATUSES_OF_A_STOP or self.stop.cause():
            self.stopped_trials.append(trial.name)
            if not self.stop.cause():
                console.warn(f"{trial.name} was stopped by {_in_words(status)}. The other trials go on.")
        else:
            self._fail(trial, error)

    def _fail(self, trial: Trial, error: str) -> None:
        trial.state = "failed"
        trial.error = " ".join(error.split())
        trial.failed_with = self.trials.digest(trial.values)
        self._save()
        log = self.trials.log(trial.name)
        console.warn(f"{trial.name} has failed: {trial.error}" + (f"\n  Its log is {log}." if log.exists() else ""))

    def _save(self) -> None:
        sweep_record.write(self.trials.folder, self.record)


def _in_words(status: int) -> str:
    """A trial that saves on a signal exits with 128 and the signal's number."""
    number = -status if status < 0 else status - 128
    return signal.Signals(number).name if number in list(signal.Signals) else f"exit status {status}"
