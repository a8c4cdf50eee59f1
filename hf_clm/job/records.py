"""What a run writes to its folder besides checkpoints and exports, and when."""

import contextlib
import dataclasses
import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import TrainerState

from hf_clm.callbacks.metrics_file import MetricsFileCallback
from hf_clm.callbacks.samples import SampleCallback
from hf_clm.callbacks.spike_guard import Spike
from hf_clm.checkpoints import catalog, hub, resume, retention, write_errors
from hf_clm.checkpoints.state import RunFacts, final_scores, remembered
from hf_clm.config import args_file
from hf_clm.data import ledger
from hf_clm.data.sampling.stream import Stream
from hf_clm.errors import RunError, UserError, first_line
from hf_clm.job import footprint, plan, recovery
from hf_clm.job.job import Job
from hf_clm.model.rehearsal import rehearse_export
from hf_clm.system import console, ranks
from hf_clm.trainer import ClmTrainer


class Books:
    """Every rank calls each method. Those that should save do the writing, and an error reaches all."""

    def __init__(self, job: Job) -> None:
        self.job, self.folder = job, footprint.run_folder(job)
        self.recorded = args_file.record(job.settings.given, job.args)
        self.settings = args_file.settings_in(self.recorded)
        self.resume = job.args.resume_from_checkpoint
        self.begun = False
        self.beside_a_run = False

    def _write(self, work: Callable[[], Any]) -> None:
        def guarded() -> None:
            try:
                work()
            except OSError as error:
                raise write_errors.write_error(self.folder.path, error) from error

        ranks.together(guarded, here=self.job.args.should_save)

    @contextlib.contextmanager
    def _full_disk_named(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not write_errors.is_the_disks(error):
                raise
            raise write_errors.write_error(self.folder.path, error) from error

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            ranks.together(lambda: stack.enter_context(self.folder.held()), here=ranks.is_main())
            with self._full_disk_named():
                yield

    def where_to_start(self) -> resume.Start:
        args = self.job.args

        def choose() -> resume.Start:
            self.folder.restore_replaced()
            return resume.choose(
                self.folder, self.job.identity, self.resume, args.overwrite_output_dir, args.backend, args.processes
            )

        start = ranks.together(choose, here=ranks.is_main())
        for warning in start.warnings:
            console.warn(warning)
        if not start.finished:
            self._write(lambda: footprint.refuse_collisions(self.job, self.folder, start))
        if start.checkpoint and not all(ranks.gather((start.checkpoint.path / "trainer_state.json").exists())):
            raise UserError(
                f"some nodes cannot see {start.checkpoint.path}. "
                "Copy it to each, and for later checkpoints put output_dir "
                "on a shared disk or set save_on_each_node."
            )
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
        ended = start.checkpoint is not None and start.checkpoint.manifest.get("ends_a_run_of") == job.work.steps
        return RunFacts(
            identity=job.identity,
            settings=self.settings,
            ledger=job.data.ledger,
            tracker_id=record["tracker_id"],
            passes=passes,
            passed_over=record.get("passed_over", []),
            started=started,
            folder=self.folder,
            ended_early=ended and "resumed_from" not in start.remember,  # naming that checkpoint asks to go on
        )

    def begin(self, trainer: ClmTrainer, start: resume.Start) -> None:
        """The first change to the folder. All that can be refused has been by now."""
        job, folder = self.job, self.folder
        needs = plan.disk_needs(job, trainer.model)

        def refuse_what_would_fail() -> None:
            names = rehearse_export(trainer.model, trainer.processing_class, trainer.origin)
            if any(isinstance(callback, SampleCallback) for callback in trainer.callback_handler.callbacks):
                names.add("samples.jsonl")
            footprint.refuse_collisions(job, folder, start, sorted(names))

        def write() -> None:
            folder.path.mkdir(parents=True, exist_ok=True)
            folder.clear_leftovers()
            at_once = needs["final model"][1] + needs["checkpoint"][1] * bool(needs["checkpoint"][0])
            if not start.over:
                self._check_space(at_once, 0 if start.checkpoint else sum(n * size for n, size in needs.values()))
            if start.over or (start.fresh and folder.read()):
                folder.start_over()
            folder.update(
                identity=job.identity, status="running", tracker_id=trainer.facts.tracker_id, **start.remember
            )
            rolls_back = job.args.spike_guard == "rollback"
            retention.finish_removals(folder, start.checkpoint, job.args.save_total_limit, rolls_back)
            recovery.store_passes(folder, job.args, trainer.tuning.passes)
            self._write_settings()
            self._write_ledger(trainer)

        self._write(refuse_what_would_fail)
        self._write(write)
        self.resume = self.resume or None  # a start over happens once
        if not self.begun:
            plan.show_when_training_begins(job, trainer, start.step)
        self.begun = True

    def _check_space(self, needed_at_once: float, needed_in_all: float) -> None:
        free = shutil.disk_usage(self.folder.path).free
        if free < needed_at_once:
            raise UserError(
                f"the disk of {self.folder.path} has {console.size(free)} free, and a checkpoint with the final model "
                f"needs {console.size(needed_at_once)}. Make space, or choose another output_dir."
            )
        if free < needed_in_all:
            console.warn(
                f"the disk has {console.size(free)} free, and the run will write up to {console.size(needed_in_all)}. "
                "See export_epochs and save_total_limit."
            )

    def roll_back(self, spike: Spike) -> None:
        job = self.job
        named = catalog.Checkpoint.at(Path(self.resume).expanduser()) if isinstance(self.resume, str) else None
        began_at = named.step if named and named.path.is_dir() else 0
        message = ranks.together(
            lambda: recovery.roll_back(self.folder, spike, job.args.max_rollbacks, job.work, began_at),
            here=job.args.should_save,
        )
        console.warn(message)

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
        scores = {key: value for key, value in final_scores(trainer.args, trainer.state).items() if key != "step"}

        def write() -> None:
            self._write_results(
                train={**train_results, "train_samples": self.job.data.ledger["train"]["samples"]}, eval=scores
            )
            self.folder.write_text("trainer_state.json", _as_trainer_saves_it(trainer.state))
            self._write_ledger(trainer)
            repository = trainer.hub_model_id if trainer.args.push_to_hub else None
            self.folder.update(status="finished", to_do={"push_to": repository})

        with ranks.in_step(self.job.args.ddp_timeout):
            trainer.save_model(_internal_call=True)
            self._write(write)
        self.wrap_up()

    def wrap_up(self) -> None:
        """The report and the push follow a finished run, and the same command makes up for them without training."""

        def report_and_push() -> None:
            if to_do := self.folder.read().get("to_do"):
                self._write_report()
                if to_do["push_to"] and self.job.args.push_to_hub and ranks.is_main():
                    self._push(to_do["push_to"])
                self.folder.update(to_do=None)

        self._write(report_and_push)

    def _push(self, repository: str) -> None:
        try:
            hub.push(self.folder.path, repository, self.job.args, "End of training")
        except Exception as error:  # the hub's client has many kinds
            raise RunError(
                f"the model is saved, but pushing it failed: {first_line(error)}. Run the same command to try again."
            ) from error

    def check_evaluation(self) -> None:
        """A folder that holds a model gets eval_results.json, and is otherwise left as it is."""
        self.beside_a_run = ranks.gather(bool(self.folder.read() or catalog.models(self.folder.path)))[0]
        names = ["eval_results.json"]
        if not self.beside_a_run:
            names += ["all_results.json", "metrics.jsonl", "ledger.json"]
            names += [] if footprint.holds_edited_settings(self.folder) else ["args.json"]
            names += ["samples.jsonl"] if self.job.args.sample_prompts else []
        self._write(lambda: self.folder.refuse_collisions(names))

    def begin_evaluation(self, trainer: ClmTrainer) -> None:
        def write() -> None:
            self.folder.remove("metrics.jsonl")
            self._write_settings()
            self._write_ledger(trainer)

        if self.beside_a_run:
            trainer.remove_callback(MetricsFileCallback)
            trainer.remove_callback(SampleCallback)
        else:
            self._write(write)
        console.table("Plan", plan.plan_rows(self.job, trainer.model, trainer.tuning.parts))

    def finish_evaluation(self, scores: dict[str, float]) -> None:
        if self.beside_a_run:
            self._write(lambda: self.folder.write_json("eval_results.json", scores))
        else:
            self._write(lambda: self._write_results(eval=scores))
        console.say(f"The scores are in {self.folder.path / 'eval_results.json'}.")

    def _write_settings(self) -> None:
        if footprint.holds_edited_settings(self.folder):
            console.note(f"{self.folder.path / 'args.json'} has been edited, and is left as it is.")
        else:
            self.folder.write_json("args.json", self.recorded)

    def _write_results(self, **results: dict[str, float]) -> None:
        if "eval_perplexity" in results["eval"]:  # run_clm.py's name
            results["eval"] = {**results["eval"], "perplexity": results["eval"]["eval_perplexity"]}
        everything = {key: value for part in results.values() for key, value in part.items()}
        for name, part in {**results, "all": everything}.items():
            if part:
                self.folder.write_json(f"{name}_results.json", dict(sorted(part.items())))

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
        self.folder.write_json("ledger.json", data.ledger)

    def _write_report(self) -> None:
        from hf_clm.report.page import render_report

        try:
            self.folder.write_text("report.html", render_report([self.folder.path]))
        except Exception as error:  # the model is safe, and must not look lost for the sake of a chart
            console.warn(f"report.html was not written: {first_line(error)}.")


def _as_trainer_saves_it(state: TrainerState) -> str:
    return json.dumps(dataclasses.asdict(state), indent=2, sort_keys=True) + "\n"
