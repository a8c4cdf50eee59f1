"""A few steps of a job with the tuned path off and then on, in a folder of their own."""

import gc
import tempfile
import time
from dataclasses import dataclass

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.callbacks.plan_watch import PlanWatchCallback
from hf_clm.callbacks.progress import ProgressBarCallback
from hf_clm.callbacks.stopwatch import StopwatchCallback
from hf_clm.checkpoints.facts import RunFacts
from hf_clm.checkpoints.state import run_state, stopped_by
from hf_clm.errors import RunError
from hf_clm.job.job import Job
from hf_clm.job.trainers import make_trainer
from hf_clm.model.anatomy import flops_per_token
from hf_clm.speed.gauges import PeakMemory, best_matmul_flops
from hf_clm.system import console, ranks
from hf_clm.system.device import is_out_of_memory
from hf_clm.trainer import ClmTrainer

_ONLY_TRAINING = {
    "eval_on_start": False, "export_epochs": False, "report_to": [], "push_to_hub": False, "sample_prompts": None,
    "profile_steps": 0, "max_minutes": None, "spike_guard": "off", "eval_metrics": None, "disable_tqdm": True,
}  # fmt: skip
_PLAIN = {
    "fast": False, "fp8": False, "merge_micro_batches": "auto",
    "torch_compile": False, "torch_compile_backend": None, "torch_compile_mode": None,
}  # fmt: skip


@dataclass
class Timing:
    """Of one of the two paths. The fields are keys of `hf-clm check --measure --json`."""

    tokens_per_second: float  # over all processes
    mfu: float
    peak_memory_bytes: int  # on the fullest device
    seconds_to_first_step: float  # from loading the model
    expected_seconds: float  # for all the run's steps, without evaluating and saving
    losses: list[float]
    parts_that_ran: list[str]
    parts_that_did_not_run: list[str]


@dataclass
class Measurement:
    device: str
    processes: int
    steps: int
    warm_up_steps: int
    run_steps: int
    peak_flops: float
    peak_flops_measured: bool  # by a matmul, since the device's is not known
    tuned: Timing
    plain: Timing | None  # None if it ran out of memory


def measure(job: Job, steps: int | None) -> Measurement:
    device = job.recipe.device
    steps = min(job.workload.steps, steps or (6 if device.is_cpu else 30))
    warm_up = min(steps - 1, max(1, steps // 3))
    peak = device.peak_flops or best_matmul_flops(
        device, job.recipe.compute_dtype or next(job.model.skeleton.parameters()).dtype
    )
    # The plain path goes first, since the tuned one changes the process's threads and allocator for good.
    console.say(f"Running {console.plural(steps, 'step')} with --fast false.")
    plain = _timed_if_it_fits(job, _PLAIN, StopwatchCallback(device, steps, warm_up), peak)
    console.say(f"Running {console.plural(steps, 'step')} on the tuned path.")
    tuned = _timed_if_it_fits(job, {}, StopwatchCallback(device, steps, warm_up), peak)
    if tuned is None:
        raise RunError("the run ran out of memory. `hf-clm check` without --measure names flags that make it fit.")
    return Measurement(
        device=device.name,
        processes=job.recipe.processes,
        steps=steps,
        warm_up_steps=warm_up,
        run_steps=job.workload.steps,
        peak_flops=peak,
        peak_flops_measured=device.peak_flops is None,
        tuned=tuned,
        plain=plain,
    )


def _timed_if_it_fits(job: Job, changes: dict, stopwatch: StopwatchCallback, peak_flops: float) -> Timing | None:
    gc.collect()
    job.recipe.device.release_memory()
    try:
        with tempfile.TemporaryDirectory(prefix="hf-clm-measure-") as folder:
            return _timed(job, {**_ONLY_TRAINING, **changes, "output_dir": folder}, stopwatch, peak_flops)
    except (RuntimeError, MemoryError) as error:
        # The other ranks are inside a collective, so several cannot go on.
        if not is_out_of_memory(error) or job.recipe.processes > 1:
            raise
        return None


def _timed(job: Job, changes: dict, stopwatch: StopwatchCallback, peak_flops: float) -> Timing:
    started = time.time()
    with PeakMemory(job.recipe.device) as memory:
        trainer = make_trainer(job, RunFacts(), callbacks=[stopwatch], **changes)
        trainer.remove_callback(ProgressBarCallback)
        trainer.add_callback(sums := _RunningSums(trainer))
        trainer.train()
    if stopped_by(trainer.state):
        raise KeyboardInterrupt

    timed_steps = stopwatch.steps - stopwatch.warm_up
    speed = (sums.tokens[stopwatch.steps] - sums.tokens[stopwatch.warm_up]) / stopwatch.seconds
    first_step = stopwatch.finished[1] - started
    watch = next(callback for callback in trainer.callback_handler.callbacks if isinstance(callback, PlanWatchCallback))
    length = round(job.workload.typical_length)
    return Timing(
        tokens_per_second=speed,
        mfu=speed * flops_per_token(trainer.model, length) / (peak_flops * job.recipe.processes),
        peak_memory_bytes=max(ranks.gather(memory.bytes)),
        seconds_to_first_step=first_step,
        expected_seconds=first_step + (job.workload.steps - 1) * stopwatch.seconds / timed_steps,
        losses=sums.losses(),
        parts_that_ran=[part for part in trainer.tuning.labels if part not in watch.idle()],
        parts_that_did_not_run=watch.idle(),
    )


class _RunningSums(TrainerCallback):
    """The trainer's sums after each step. Those on the device are read only at the end, so that no step waits."""

    def __init__(self, trainer: ClmTrainer) -> None:
        self.trainer = trainer
        self.tokens, self.predicted, self.loss = [0], [0], [torch.zeros_like(trainer.step_loss.loss_on_device)]

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.tokens.append(run_state(state)["tokens"])
        self.predicted.append(run_state(state)["loss_count"])
        self.loss.append(self.trainer.step_loss.loss_on_device.clone())

    def losses(self) -> list[float]:
        sums = ranks.summed(torch.stack(self.loss)).diff().cpu()
        return (sums / torch.tensor(self.predicted).diff().clamp(min=1)).tolist()
