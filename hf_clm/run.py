"""The job on one page: settings → data → model → trainer → train."""

if __name__ == "__main__":  # first, so that the command decides how and when the slow imports below happen
    import sys

    from hf_clm.cli import main

    sys.exit(main(["train", *sys.argv[1:]]))

import contextlib
import dataclasses
import gc
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from hf_clm.callbacks.spike_guard import Spike
from hf_clm.callbacks.stop_signal import EXIT_STATUS
from hf_clm.callbacks.wandb_logging import one_wandb_run
from hf_clm.checkpoints.state import RunFacts, final_scores, stopped_by
from hf_clm.config import settings as configuration
from hf_clm.errors import UserError
from hf_clm.job import recovery
from hf_clm.job.job import Job, Objects
from hf_clm.job.records import Books
from hf_clm.job.summary import summary_rows
from hf_clm.system import console, ranks
from hf_clm.system.device import is_out_of_memory
from hf_clm.trainer import ClmTrainer


def train(
    config: str | Path | Mapping[str, Any] | None = None,
    /,
    *,
    model: Any = None,
    tokenizer: Any = None,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    callbacks: Sequence[Any] = (),
    **settings: Any,
) -> ClmTrainer:
    """Run what `hf-clm train` would, and return the trainer.

    `config` is a settings file or a mapping, and keywords beat it. The model, the tokenizer and the data sets are each
    an object, or a name or path. After a signal this saves and raises SystemExit, with a status such as 143.
    """
    passed = {
        "model_name_or_path": model,
        "tokenizer_name": tokenizer,
        "train_file": train_dataset,
        "validation_file": eval_dataset,
    }
    names = {key: value for key, value in passed.items() if isinstance(value, str | Path)}
    if twice := [key for key, value in passed.items() if value is not None and key in settings]:
        raise UserError(f"{twice[0]} is given twice, once as an object or under its short name. Keep one of them.")
    given: list[Any] = [None if key in names else value for key, value in passed.items()]
    objects = Objects(given[0], given[1], given[2], given[3], callbacks)
    started = time.time()
    job = Job(configuration.from_python(config, {**names, **settings}, objects.stand_for()), objects)
    trainer = run(job, started) or _with_final_model(job)
    if status := exit_status_of(trainer):
        raise SystemExit(status)
    return trainer


def run(job: Job, started: float) -> ClmTrainer | None:
    """None for a run that was finished before."""
    books = Books(job)
    if not job.args.do_train:
        return _evaluate(job, books)
    with books.held(), one_wandb_run():
        restore = recovery.keep_initial_weights(job)
        while True:
            start = books.where_to_start()
            if start.finished:
                books.wrap_up()
                console.say(f"The run in {job.folder} is finished, so there is nothing to do.")
                return None
            trainer = _trainer(job, books.facts(start, started))
            books.begin(trainer, start)
            try:
                output = trainer.train(start.checkpoint and start.checkpoint.path)
                break
            except Spike as spike:
                books.roll_back(spike)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                recovery.after_out_of_memory(
                    books.folder, job.args, trainer.tuning.passes, not trainer.tuning.objective.auxiliary
                )
            del trainer
            gc.collect()
            job.args.hardware.release_memory()
            restore()

        if cause := stopped_by(trainer.state):
            books.pause(trainer, cause)
            return trainer
        # A callback may have ended the run before its last evaluation was due.
        if trainer.eval_dataset is not None and not final_scores(trainer.args, trainer.state):
            with contextlib.closing(trainer), ranks.in_step(job.args.ddp_timeout):
                trainer.evaluate()
        books.finish(trainer, output.metrics)
    console.table("Finished", summary_rows(trainer, time.time() - started))
    return trainer


def _trainer(job: Job, facts: RunFacts, model: Any = None) -> ClmTrainer:
    args = job.fresh_arguments()
    if model is None:
        model, origin = job.load_model()
        facts = dataclasses.replace(facts, origin=origin)
    return ClmTrainer(
        model,
        args,
        train_dataset=job.data.train if args.do_train else None,
        eval_dataset=job.data.eval_dataset,
        processing_class=job.tokenizer,
        callbacks=list(job.objects.callbacks),
        facts=facts,
    )


def _evaluate(job: Job, books: Books) -> ClmTrainer:
    books.check_evaluation()
    trainer = _trainer(job, RunFacts(settings=books.settings, ledger=job.data.ledger))
    books.begin_evaluation(trainer)
    with contextlib.closing(trainer), ranks.in_step(job.args.ddp_timeout):
        books.finish_evaluation(trainer.evaluate())
    return trainer


def _with_final_model(job: Job) -> ClmTrainer:
    """Python callers get a trainer for a finished run too."""
    from transformers import AutoModelForCausalLM, TrainerState

    model = AutoModelForCausalLM.from_pretrained(job.folder, trust_remote_code=job.options.trust_remote_code)
    trainer = _trainer(job, RunFacts(job.identity, ledger=job.data.ledger), model)
    with contextlib.suppress(OSError):
        trainer.state = TrainerState.load_from_json(str(job.folder / "trainer_state.json"))
    trainer.close()
    return trainer


def exit_status_of(trainer: ClmTrainer | None) -> int:
    return EXIT_STATUS.get(str(trainer and stopped_by(trainer.state)), 0)


def command(argv: Sequence[str]) -> int:
    status = exit_status_of(run(Job(configuration.from_command_line(argv)), psutil.Process().create_time()))
    if status:  # the launcher signals the other ranks as soon as the first has exited
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ranks.leave()
    return status
