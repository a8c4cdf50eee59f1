"""A job with do_eval and without do_train."""

import contextlib

from hf_clm.callbacks.metrics_file import MetricsFileCallback
from hf_clm.callbacks.samples import SampleCallback
from hf_clm.checkpoints import catalog
from hf_clm.checkpoints.facts import RunFacts
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.job import footprint, plan
from hf_clm.job.job import Job
from hf_clm.job.records import RunRecords
from hf_clm.job.trainers import make_trainer
from hf_clm.system import console, ranks
from hf_clm.trainer import ClmTrainer

_RESULTS = "eval_results.json"


def evaluate(job: Job, records: RunRecords) -> ClmTrainer:
    """A folder that holds a run or a model gets eval_results.json, and is otherwise left as it is."""
    folder = records.folder
    holds_a_run = ranks.run_and_share(lambda: _holds_a_run(folder), here=ranks.is_main())
    records.on_writing_ranks(lambda: folder.refuse_collisions([_RESULTS] if holds_a_run else _all_names(job, folder)))
    trainer = make_trainer(job, RunFacts(settings=records.settings, ledger=job.data.ledger))

    def begin() -> None:
        folder.remove("metrics.jsonl")
        records.write_settings()
        records.write_ledger(trainer)

    if holds_a_run:
        trainer.remove_callback(MetricsFileCallback)
        trainer.remove_callback(SampleCallback)
    else:
        records.on_writing_ranks(begin)
    plan.show(job, trainer.model, trainer.tuning.labels)

    with contextlib.closing(trainer), ranks.keeping_pace(job.args.ddp_timeout):
        scores = trainer.evaluate()
        if holds_a_run:
            records.on_writing_ranks(lambda: folder.write_json(_RESULTS, scores))
        else:
            records.on_writing_ranks(lambda: records.write_results(training={}, evaluation=scores))
        console.say(f"The scores are in {folder.path / _RESULTS}.")
    return trainer


def _holds_a_run(folder: RunFolder) -> bool:
    return bool(folder.read() or catalog.models(folder.path))


def _all_names(job: Job, folder: RunFolder) -> list[str]:
    """What the job writes in a folder of its own."""
    names = [_RESULTS, "all_results.json", "metrics.jsonl", "ledger.json"]
    if not footprint.holds_edited_settings(folder):
        names.append("args.json")
    if job.args.sample_prompts:
        names.append("samples.jsonl")
    return names
