"""A torch.profiler trace of a few steps, and where their time goes."""

import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.backends import backend_for
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.system import console
from hf_clm.system.device import device_at

_WARM_UP_STEPS = 2


class ProfileCallback(TrainerCallback):
    """The device is waited for at each phase's end, so these steps run a little slower than the others."""

    def __init__(self, steps: int) -> None:
        self.steps, self.done = steps, 0
        self.profiler: Any = None
        self.seconds: Counter[str] = Counter()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.device = device_at(args.device)
        self.after = max(state.global_step, min(state.global_step + _WARM_UP_STEPS, state.max_steps - self.steps))
        self._start_if_due(state)

    def _start_if_due(self, state: TrainerState) -> None:
        if state.global_step == self.after < state.max_steps:
            self.profiler = torch.profiler.profile(activities=torch.profiler.supported_activities())
            self.profiler.start()
            self.since = time.perf_counter()

    def _ended(self, phase: str) -> None:
        if self.profiler is not None:
            self.device.synchronize()
            now = time.perf_counter()
            self.seconds[phase] += now - self.since  # type: ignore[assignment]
            self.since = now

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._ended("data")

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._ended("forward and backward")

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._ended("optimizer")

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self.since = time.perf_counter()

    on_log = on_evaluate = on_epoch_begin = on_save

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self.done += self.profiler is not None
        if self.profiler is not None and (self.done == self.steps or control.should_training_stop):
            self._report(args)
        self._start_if_due(state)
        self.since = time.perf_counter()

    def _report(self, args: TrainingArguments) -> None:
        profiler = self.profiler
        self.close()
        folder, name = RunFolder(Path(args.output_dir)), f"profile/trace-rank{args.process_index}.json"
        with tempfile.TemporaryDirectory() as scratch:
            profiler.export_chrome_trace(f"{scratch}/trace.json")
            folder.write_text(name, Path(scratch, "trace.json").read_text("utf-8", errors="replace"))
        trace = folder.path / name
        collectives = [event for event in profiler.key_averages() if event.key.startswith(("gloo:", "nccl:"))]
        talking = sum(event.device_time_total or event.cpu_time_total for event in collectives) / 1e6
        total = sum(self.seconds.values())

        def line(seconds: float) -> str:
            return f"{1000 * seconds / self.done:9.1f} ms  {seconds / total:6.1%}"

        rows = [(phase, line(seconds)) for phase, seconds in self.seconds.items()]
        rows.append(("communication", line(talking) + "  (within the above)"))
        backend = backend_for(args)
        if backend.steps_in_backward:
            rows.append(("note", f"{backend.family}'s optimizer steps within backward"))
        console.table(
            f"Where a step's time goes, over {console.plural(self.done, 'step')}", [*rows, ("trace", str(trace))]
        )

    def close(self) -> None:
        profiler, self.profiler = self.profiler, None
        if profiler is not None:
            profiler.stop()
