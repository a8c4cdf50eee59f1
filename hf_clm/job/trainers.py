"""Making a job's trainer."""

import contextlib
import dataclasses

from torch import nn
from transformers import AutoModelForCausalLM, TrainerCallback, TrainerState

from hf_clm.checkpoints.facts import RunFacts
from hf_clm.errors import UserError
from hf_clm.job import chat_setup
from hf_clm.job.job import Job
from hf_clm.job.request import training_arguments
from hf_clm.system.run_files import TRAINER_STATE
from hf_clm.trainer import ClmTrainer

_PASSED_ON = (
    "data_collator",
    "compute_loss_func",
    "compute_metrics",
    "optimizer_cls_and_kwargs",
    "preprocess_logits_for_metrics",
)


def make_trainer(
    job: Job,
    facts: RunFacts,
    *,
    model: nn.Module | None = None,
    callbacks: list[TrainerCallback] | None = None,
    **changed_settings: object,
) -> ClmTrainer:
    """It loads the job's model, unless it is given one. Every rank must call this."""
    objects = job.objects
    args = training_arguments(job.settings, **{"output_dir": str(job.folder), **changed_settings})
    facts = dataclasses.replace(facts, workload=job.workload)
    if model is None:
        model, origin = job.load_model()
        chat_setup.prepare(job, model)
        facts = dataclasses.replace(facts, origin=origin)
    # Only what was given is passed on, since a subclass may set the rest in its own constructor.
    given = {name: getattr(objects, name) for name in _PASSED_ON if getattr(objects, name) is not None}
    if job.request.tasks:
        given["tasks"] = job.request.tasks
    trainer = objects.trainer_class(
        model=model,
        args=args,
        train_dataset=job.data.train if args.do_train else None,
        eval_dataset=job.data.eval_dataset,
        processing_class=job.model.tokenizer,
        callbacks=list(objects.callbacks if callbacks is None else callbacks),
        facts=facts,
        **given,
    )
    if trainer.facts.started != facts.started:  # The trainer has made facts of its own.
        raise UserError(
            f"{objects.trainer_class.__name__} must pass `facts` on to ClmTrainer, or the run could not be resumed. "
            "Take **kwargs in its constructor, and hand them to super().__init__."
        )
    return trainer


def trainer_of_finished_run(job: Job) -> ClmTrainer:
    """Python callers get a trainer for such a run too, with its final model."""
    model = AutoModelForCausalLM.from_pretrained(job.folder, trust_remote_code=job.model.options.trust_remote_code)
    trainer = make_trainer(job, RunFacts(identity=job.identity, ledger=job.data.ledger), model=model)
    with contextlib.suppress(OSError):
        trainer.state = TrainerState.load_from_json(str(job.folder / TRAINER_STATE))
    trainer.close()
    return trainer
