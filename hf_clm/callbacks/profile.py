"""A torch.profiler trace of a few steps, and where their time goes."""

import tempfile
import time
from collections import defaultdict
from pathlib import Path

from torch.profiler import profile, supported_activities
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.backends import backend_for
from hf_clm.checkpoints.output_dir import output_dir_of
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.system import console
from hf_clm.system.device import device_at

_UNPROFILED_STEPS = 2  # A start's first steps are slower than the rest.


class ProfileCallback(TrainerCallback):
    """The device is waited for at each phase's end, so these steps run a little slower than the others."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self._starts_after_step = 0
        self._profiled_steps = 0
        self._profiler: profile | None = None
        self._seconds_by_phase: dict[str, float] = defaultdict(float)
        self._phase_began = 0.0

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        latest_start = max(state.global_step, state.max_steps - self.steps)
        self._starts_after_step = min(state.global_step + _UNPROFILED_STEPS, latest_start)
        self._start_if_due(state)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._end_phase("data", args)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._end_phase("forward and backward", args)

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._end_phase("optimizer", args)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if profiler := self._profiler:
            self._profiled_steps += 1
            if self._profiled_steps == self.steps or control.should_training_stop:
                self.close()
                self._report(profiler, args)
        self._start_if_due(state)
        self._begin_phase()

    # The time up to each of these events belongs to no phase of a step.

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        self._begin_phase()

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._begin_phase()

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        self._begin_phase()

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._begin_phase()

    def close(self) -> None:
        profiler = self._profiler
        self._profiler = None
        if profiler is not None:
            profiler.stop()

    def _start_if_due(self, state: TrainerState) -> None:
        if state.global_step == self._starts_after_step and state.global_step < state.max_steps:
            self._profiler = profile(activities=supported_activities())
            self._profiler.start()
            self._begin_phase()

    def _begin_phase(self) -> None:
        self._phase_began = time.perf_counter()

    def _end_phase(self, phase: str, args: TrainingArguments) -> None:
        if self._profiler is not None:
            device_at(args.device).synchronize()
            self._seconds_by_phase[phase] += time.perf_counter() - self._phase_began
            self._begin_phase()

    def _report(self, profiler: profile, args: TrainingArguments) -> None:
        trace = _write_trace(profiler, args)
        total = sum(self._seconds_by_phase.values())

        def time_and_share(seconds: float) -> str:
            return f"{1000 * seconds / self._profiled_steps:9.1f} ms  {seconds / total:6.1%}"

        rows = [(phase, time_and_share(seconds)) for phase, seconds in self._seconds_by_phase.items()]
        rows.append(("communication", time_and_share(_communication_seconds(profiler)) + "  (within the above)"))
        backend = backend_for(args)
        if backend.steps_in_backward:
            rows.append(("note", f"{backend.family}'s optimizer steps within backward"))
        rows.append(("trace", str(trace)))
        console.table(f"Where a step's time goes, over {console.plural(self._profiled_steps, 'step')}", rows)


def _write_trace(profiler: profile, args: TrainingArguments) -> Path:
    """The profiler can only write to a path, and only RunFolder may write in the run's folder."""
    with tempfile.TemporaryDirectory() as scratch:
        exported = Path(scratch, "trace.json")
        profiler.export_chrome_trace(str(exported))
        text = exported.read_text("utf-8", errors="replace")
    folder = RunFolder(output_dir_of(args))
    name = f"profile/trace-rank{args.process_index}.json"
    folder.write_text(name, text)
    return folder.path / name


def _communication_seconds(profiler: profile) -> float:
    collectives = [event for event in profiler.key_averages() if event.key.startswith(("gloo:", "nccl:"))]
    microseconds = sum(event.device_time_total or event.cpu_time_total for event in collectives)
    return microseconds / 1e6
