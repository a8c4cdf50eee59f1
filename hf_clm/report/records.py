"""One run, as its folder shows it. Nothing is written there."""

import bisect
import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hf_clm.checkpoints import catalog
from hf_clm.errors import UserError
from hf_clm.report.files import METRICS, Series, read_object, read_series
from hf_clm.report.finding import is_run_record
from hf_clm.report.states import CAN_GO_ON, State, state_of
from hf_clm.system.metric_names import STEP
from hf_clm.system.run_files import CHECKPOINT, TRAINER_STATE
from hf_clm.system.types import JsonObject

_NEWEST_KNOWN_FORMAT = 1  # of run.json
_LOGS_FOR_SPEED = 20


class BranchPoint(NamedTuple):
    trunk: Path  # where it was when the branch began
    trunk_id: str | None
    step: int


@dataclass
class Run:
    name: str
    folder: Path
    state: State
    cause: str | None = None  # why it paused, failed or stopped early
    step: int = 0  # the last that is known to be done
    steps: int | None = None  # its planned length
    settings: JsonObject = field(default_factory=dict)
    given_keys: set[str] = field(default_factory=set)  # the settings that the user gave
    swept: JsonObject = field(default_factory=dict)  # what a sweep chose for it
    identity: JsonObject = field(default_factory=dict)
    tracker_id: str | None = None
    branch_point: BranchPoint | None = None
    ledger: JsonObject = field(default_factory=dict)
    series: dict[str, Series] = field(default_factory=dict)  # by metric
    final_tokens: int | None = None  # set where the last steps of a finished run are not logged
    best_step: int | None = None  # set where the final model is an earlier checkpoint's

    @property
    def first_step(self) -> int:
        return self.branch_point.step if self.branch_point else 0

    @property
    def tokens(self) -> float | None:
        return self.final_tokens or self.latest("train/tokens")

    def latest(self, metric: str) -> float | None:
        """A metric's last value, if it is finite. The scores are those of the model that the run saved."""
        series = self.series.get(metric, Series())
        end = len(series.steps)
        if self.best_step is not None and metric.startswith("eval/"):
            end = bisect.bisect_right(series.steps, self.best_step)
        if end == 0 or math.isnan(series.values[end - 1]):
            return None
        return series.values[end - 1]

    @property
    def tokens_per_second(self) -> float | None:
        """The median of the last logs, which the slow first steps of a start do not move."""
        recent = self.series.get("train/tokens_per_second", Series()).values[-_LOGS_FOR_SPEED:]
        speeds = [speed for speed in recent if speed > 0]
        return statistics.median(speeds) if speeds else None

    @property
    def seconds_left(self) -> float | None:
        """The remaining steps at the recent speed, with as much evaluation for each as there has been so far."""
        speed, tokens_per_step = self.tokens_per_second, self._tokens_per_step()
        if self.state not in CAN_GO_ON or self.steps is None or speed is None or tokens_per_step is None:
            return None
        return max(0, self.steps - self.step) * (tokens_per_step / speed + self._evaluation_seconds_per_step())

    def _tokens_per_step(self) -> float | None:
        series = self.series.get("train/tokens", Series())
        logs = list(zip(series.steps[-_LOGS_FOR_SPEED:], series.values[-_LOGS_FOR_SPEED:], strict=True))
        if len(logs) == 1 and self.branch_point is None:
            logs.insert(0, (0, 0))
        if len(logs) < 2 or logs[0][0] == logs[-1][0]:
            return None
        (first_step, first_tokens), (last_step, last_tokens) = logs[0], logs[-1]
        return (last_tokens - first_tokens) / (last_step - first_step)

    def _evaluation_seconds_per_step(self) -> float:
        series = self.series.get("eval/runtime", Series())
        logs = zip(series.steps, series.values, strict=True)
        seconds = [runtime for step, runtime in logs if step > self.first_step and runtime > 0]
        return sum(seconds) / (series.steps[-1] - self.first_step) if seconds else 0.0


def read_run(folder: Path, name: str, *, all_of_training: bool = True) -> Run:
    """Without `all_of_training`, the series under `train/` hold only the recent logs."""
    record = _read_record(folder)
    state = state_of(folder, record) if "status" in record else State.NOT_RECORDED
    if state == State.KILLED:  # It may have ended in order between the two looks.
        record = _read_record(folder) or record
        state = state_of(folder, record)
    settings = read_object(folder / "args.json")
    defaults = settings.pop("_defaults", None) or {}
    settings.pop("_format_version", None)
    ledger = read_object(folder / "ledger.json")
    series = read_series(folder / METRICS, all_of_training=all_of_training)
    run = Run(
        name=name,
        folder=folder,
        state=state,
        cause=record.get("cause"),
        step=int(series[STEP].steps[-1]) if series else 0,
        steps=record.get("identity", {}).get("steps"),
        settings=settings,
        given_keys=settings.keys() - defaults,
        identity=record.get("identity", {}),
        tracker_id=record.get("tracker_id"),
        branch_point=_branch_point(record),
        ledger={split: account for split, account in ledger.items() if isinstance(account, dict)},
        series=series,
    )
    run.step = max(run.step, run.first_step)
    if state == State.FINISHED:
        _add_ending(run)
    elif state != State.NOT_RECORDED:
        _add_newest_checkpoint(run, record)
    elif settings.get("do_train") is False:
        run.state = State.EVALUATION_ONLY
    return run


def _read_record(folder: Path) -> JsonObject:
    """run.json, unless it is another tool's."""
    record = read_object(folder / "run.json")
    if not is_run_record(record):
        return {}
    if record["format_version"] > _NEWEST_KNOWN_FORMAT:
        raise UserError(f"it was written by a newer hf-clm (format {record['format_version']}). Upgrade hf-clm.")
    return record


def _branch_point(record: JsonObject) -> BranchPoint | None:
    branch = record.get("branch")
    if not branch:
        return None
    return BranchPoint(trunk=Path(branch["trunk"]), trunk_id=branch["trunk_id"], step=branch["step"])


def _add_ending(run: Run) -> None:
    loads_best = run.settings.get("load_best_model_at_end")
    if run.step == run.steps and not loads_best:  # Trainer's state repeats every log, so it is slow to read.
        return
    trainer_state = read_object(run.folder / TRAINER_STATE)
    if "global_step" not in trainer_state:
        return
    run.step = trainer_state["global_step"]
    run.steps = trainer_state["max_steps"]
    run.final_tokens = trainer_state["stateful_callbacks"].get("hf_clm", {}).get("tokens")
    if run.step < trainer_state["max_steps"]:
        run.state = State.STOPPED_EARLY
    best_checkpoint = CHECKPOINT.fullmatch(Path(trainer_state["best_model_checkpoint"] or "").name)
    if loads_best and best_checkpoint:
        run.best_step = int(best_checkpoint[1])


def _add_newest_checkpoint(run: Run, record: JsonObject) -> None:
    """A run that stops between two logs has got further than they say."""
    checkpoints = [checkpoint for checkpoint in catalog.current(run.folder, record) if checkpoint.manifest]
    if not checkpoints or checkpoints[0].step < run.step:
        return
    run.step = checkpoints[0].step
    # Earlier releases recorded no pause. What shows one there is that no logged step was lost.
    if run.state == State.KILLED and "cause" not in record:
        run.state = State.PAUSED
