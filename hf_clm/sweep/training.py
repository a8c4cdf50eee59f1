"""One trial, within its own processes: an ordinary run, which asks the sweep whether to go on."""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import filelock
import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm import run
from hf_clm.config.settings import Settings
from hf_clm.job.mirroring import MirrorIncomplete
from hf_clm.job.preparing import prepare_job
from hf_clm.job.request import Objects
from hf_clm.sweep.mirror import SweepMirror
from hf_clm.sweep.worker import SECONDS_TO_SAVE, Line
from hf_clm.system import console, ranks
from hf_clm.system.run_files import LOCK


class ShallIGoOn:
    """The question after an evaluation. The sweep finds the scores in metrics.jsonl, and answers with a bool."""


class PruningCallback(TrainerCallback):
    def __init__(self, line: Line) -> None:
        self.line = line

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if state.global_step >= state.max_steps or control.should_training_stop:
            return
        if ranks.run_and_share(self._is_pruned, here=ranks.is_main()):
            console.say(f"The sweep prunes this trial after step {state.global_step:,}.")
            control.should_training_stop = True

    def _is_pruned(self) -> bool:
        self.line.send(ShallIGoOn())
        return self.line.receive() is False


def train(line: Line, *, settings: Settings, is_new: bool, may_be_pruned: bool, processes_at_once: int) -> int:
    folder = Path(settings.given["output_dir"])
    os.environ.setdefault("WANDB_RUN_GROUP", folder.absolute().parent.name)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // processes_at_once))
    _wait_until_free(folder)
    objects = Objects(callbacks=[PruningCallback(line)] if may_be_pruned else [])
    job = prepare_job(settings, objects, uses_mirror=not is_new)
    if job.args.mirror_to and ranks.is_main():
        # The sweep's own process forks, and so starts no thread for this.
        threading.Thread(target=SweepMirror(settings, folder.parent).try_to_send_record, daemon=True).start()
    try:
        status = run.exit_status_of(run.run(job, started=time.time(), is_new=is_new))
    except MirrorIncomplete as error:  # The trial is finished, and the sweep tries again at its end.
        console.warn(str(error))
        status = 0
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The work is done, and a late signal would hide that.
    ranks.leave()
    return status


def _wait_until_free(folder: Path) -> None:
    """The trial's processes of a sweep that was just killed may still be saving. The run reports any other trouble."""
    if not (folder / LOCK).exists() or not console.prints_for_node():
        return
    lock = filelock.FileLock(os.path.realpath(folder / LOCK), timeout=SECONDS_TO_SAVE, fallback_to_soft=False)
    with contextlib.suppress(OSError), lock:
        pass
