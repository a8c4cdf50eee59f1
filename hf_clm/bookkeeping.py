"""What a run writes to its folder besides checkpoints and exports, and when."""

import contextlib
import errno
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from . import console, disk, plan, ranks, recovery
from .callbacks.metrics_file import MetricsFileCallback
from .callbacks.samples import SampleCallback
from .callbacks.spike_guard import Spike
from .checkpoints import atomic, catalog, hub, resume
from .checkpoints.run_folder import RunFolder
from .checkpoints.state import RunFacts, final_scores, remembered
from .config import args_file
from .data import ledger
from .data.stream import Stream
from .errors import RunError, UserError, first_line
from .job import Job
from .trainer import ClmTrainer


class Books:
    """Every rank calls each method. Those that should save do the writing, and an error reaches all."""

    def __init__(self, job: Job) -> None:
        self.job, self.folder = job, RunFolder(job.folder)
        self.recorded = args_file.record(job.settings.given, job.args)
        self.settings = args_file.settings_in(self.recorded)
        self.resume = job.args.resume_from_checkpoint
        self.begun = False

    def _write(self, work: Callable[[], Any]) -> None:
        def guarded() -> None:
            with self._full_disk_named():
                work()

        ranks.together(guarded, here=self.job.args.should_save)

    @contextlib.contextmanager
    def _full_disk_named(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise RunError(
                f"cannot write to {self.folder.path}: {error.strerror}. Make space, and run the same command again."
            ) from error

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            ranks.together(lambda: stack.enter_context(self.folder.held()), here=ranks.is_main())
            with self._full_disk_named():
                yield

    def where_to_start(self) -> resume.Start:
        args = self.job.args

        def choose() -> resume.Start:
            atomic.restore_replaced(self.folder.path)
            return resume.choose(
                self.folder, self.job.identity, self.resume, args.overwrite_output_dir, args.backend, args.processes
            )

        start = ranks.together(choose, here=ranks.is_main())
        if start.checkpoint and not all(ranks.gather((start.checkpoint.path / "trainer_state.json").exists())):
            raise UserError(
                f"some nodes cannot see {start.checkpoint.path}. "
                "Copy it to each, and for later checkpoints put output_dir "
                "on a shared disk or set save_on_each_node."
            )
        for warning in start.warnings:
            console.warn(warning)
        for note in start.notes:
            console.note(note)
        return start

    def facts(self, start: resume.Start, started: float) -> RunFacts:
        job = self.job
        fresh_id = uuid.uuid4().hex[:12]
        record: dict[str, Any] = ranks.together(
            lambda: {"tracker_id": fresh_id, **({} if start.fresh else self.folder.read())}, here=ranks.is_main()
        )
        passes = None if start.fresh else recovery.stored_passes(self.folder, job.args)
        return RunFacts(
            job.identity,
            self.settings,
            job.data.ledger,
            record["tracker_id"],
            passes,
            record.get("passed_over", []),
            started,
        )

    def begin(self, trainer: ClmTrainer, start: resume.Start) -> None:
        """The first change to the folder. All that can be refused has been by now."""
        job, folder = self.job, self.folder
        needs = plan.disk_needs(job, trainer.model)

        def write() -> None:
            folder.path.mkdir(parents=True, exist_ok=True)
            atomic.clear_leftovers(folder.path)
            at_once = needs["final model"][1] + needs["checkpoint"][1] * bool(needs["checkpoint"][0])
            if not start.over:
                folder.check_space(at_once, 0 if start.checkpoint else sum(n * size for n, size in needs.values()))
            if start.over or (start.fresh and folder.read()):
                folder.start_over()
            changes: dict[str, Any] = {}
            named = str(Path(self.resume).expanduser().absolute()) if isinstance(self.resume, str) else None
            if named and start.checkpoint and str(start.checkpoint.path) == named:
                newest = max((checkpoint.sequence for checkpoint in catalog.checkpoints(folder.path)), default=0)
                changes = {"resumed_from": named, "resumed_after": newest}
            folder.update(identity=job.identity, status="running", tracker_id=trainer.facts.tracker_id, **changes)
            recovery.store_passes(folder, job.args, trainer.tuning.passes)
            disk.write_json(folder.path / "args.json", self.recorded)
            self._write_ledger(trainer)

        self._write(write)
        self.resume = self.resume or None  # a start over happens once
        if not self.begun:
            console.table(
                "Plan",
                plan.plan_rows(
                    job, trainer.model, trainer.tuning.parts, start.checkpoint.step if start.checkpoint else 0
                ),
            )
        self.begun = True

    def roll_back(self, spike: Spike) -> None:
        record = ranks.together(self.folder.read, here=ranks.is_main())
        changes = recovery.after_spike(record, spike, self.job.args.max_rollbacks, self.job.work)

        def write() -> None:
            self.folder.update(**changes)
            # A checkpoint from within the steps now passed over has learned from them.
            first = min(set(changes["passed_over"]) - set(record.get("passed_over", [])), default=spike.step)
            for checkpoint in catalog.checkpoints(self.folder.path):
                if checkpoint.manifest and first <= checkpoint.step < spike.step:
                    atomic.remove(checkpoint.path)

        self._write(write)

    def pause(self, trainer: ClmTrainer, cause: str) -> None:
        self._write(lambda: self._write_ledger(trainer))
        step, saved = trainer.state.global_step, self.folder.path / f"checkpoint-{trainer.state.global_step}"
        after = (
            f"Saved {saved}. Run the same command to continue."
            if self.job.args.own_checkpoints
            else "Checkpoints are off, so it cannot continue."
        )
        console.say(f"Stopped by {cause} after step {step:,} of {trainer.state.max_steps:,}. {after}")
        if cause == "max_minutes":
            self._write(self._write_report)

    def finish(self, trainer: ClmTrainer, train_results: dict[str, float]) -> None:
        trainer.save_model(_internal_call=True)
        scores = {key: value for key, value in final_scores(trainer.args, trainer.state).items() if key != "step"}

        def write() -> None:
            self._write_results(
                train={**train_results, "train_samples": self.job.data.ledger["train"]["samples"]}, eval=scores
            )
            trainer.state.save_to_json(str(self.folder.path / "trainer_state.json"))
            self._write_ledger(trainer)
            self._write_report()

        self._write(write)
        if trainer.args.push_to_hub and ranks.is_main():
            try:
                hub.push(self.folder.path, trainer.hub_model_id, trainer.args, "End of training")
            except Exception as error:  # the hub's client has many kinds
                raise RunError(
                    f"the model is saved, but pushing it failed: {first_line(error)}. "
                    "Run the same command to try again."
                ) from error
        self._write(lambda: self.folder.update(status="finished"))

    def begin_evaluation(self, trainer: ClmTrainer) -> None:
        """A folder that holds a model gets eval_results.json, and is otherwise left as it is."""
        self.beside_a_run = ranks.gather(bool(self.folder.read() or self.folder.models()))[0]
        if self.beside_a_run:
            trainer.remove_callback(MetricsFileCallback)
            trainer.remove_callback(SampleCallback)
        else:

            def write() -> None:
                (self.folder.path / "metrics.jsonl").unlink(missing_ok=True)
                disk.write_json(self.folder.path / "args.json", self.recorded)
                self._write_ledger(trainer)

            self._write(write)
        console.table("Plan", plan.plan_rows(self.job, trainer.model, trainer.tuning.parts))

    def finish_evaluation(self, scores: dict[str, float]) -> None:
        path = self.folder.path / "eval_results.json"
        self._write(lambda: disk.write_json(path, scores) if self.beside_a_run else self._write_results(eval=scores))
        console.say(f"The scores are in {path}.")

    def _write_results(self, **results: dict[str, float]) -> None:
        if "eval_perplexity" in results["eval"]:  # run_clm.py's name
            results["eval"] = {**results["eval"], "perplexity": results["eval"]["eval_perplexity"]}
        everything = {key: value for part in results.values() for key, value in part.items()}
        for name, part in {**results, "all": everything}.items():
            if part:
                disk.write_json(self.folder.path / f"{name}_results.json", dict(sorted(part.items())))

    def _write_ledger(self, trainer: ClmTrainer) -> None:
        data = self.job.data
        if isinstance(data.train, Stream):
            ledger.set_streamed(
                data.ledger, data.train.tallies(), trainer.state.global_step * self.job.args.global_batch
            )
        data.ledger["train"].update(
            passed_over_steps=trainer.facts.passed_over,
            skipped_steps=remembered(trainer.state).get("skipped_steps", []),
        )
        disk.write_json(self.folder.path / "ledger.json", data.ledger)

    def _write_report(self) -> None:
        from .report.page import write_report

        try:
            write_report([self.folder.path], self.folder.path / "report.html")
        except Exception as error:  # the model is safe, and must not look lost for the sake of a chart
            console.warn(f"report.html was not written: {first_line(error)}.")
