"""The files that a job writes to its run folder, besides checkpoints and exports."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping

from transformers import TrainerState

from hf_clm.checkpoints import write_errors
from hf_clm.checkpoints.state import run_state
from hf_clm.config import args_file
from hf_clm.data import ledger
from hf_clm.data.sampling.stream import Stream
from hf_clm.errors import UserError, first_line
from hf_clm.job import footprint
from hf_clm.job.job import Job
from hf_clm.system import console, ranks
from hf_clm.trainer import ClmTrainer


class RunRecords:
    """The `write_…` methods belong within `on_writing_ranks`."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.folder = footprint.run_folder(job)
        self._args_json = args_file.record(job.settings.given, job.args)
        self.settings = args_file.settings_in(self._args_json)  # all of them, with the defaults
        self.has_begun = False  # whether this start has entered itself in run.json
        self.replaced_runs: list[str] = []  # The user has started over from these, so the mirror may drop them.

    def on_writing_ranks(self, task: Callable[[], object]) -> None:
        """Every rank must call this. Those that should save run the task, and an error reaches all."""

        def with_cause_named() -> None:
            try:
                task()
            except OSError as error:
                raise write_errors.write_error(self.folder.path, error) from error

        ranks.run_and_share(with_cause_named, here=self.job.args.should_save)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out of the folder, and name a full disk as the cause wherever it strikes."""
        with contextlib.ExitStack() as stack:
            ranks.run_and_share(lambda: stack.enter_context(self.folder.locked()), here=ranks.is_main())
            try:
                yield
            except OSError as error:
                if not write_errors.is_out_of_space(error):
                    raise
                raise write_errors.write_error(self.folder.path, error) from error

    @contextlib.contextmanager
    def noting_failure(self) -> Iterator[None]:
        """An error that ends the run goes into run.json, which tells it from a kill. Use this within `locked`."""
        try:
            yield
        except Exception as error:
            if self.has_begun and ranks.is_main():
                with contextlib.suppress(OSError, UserError):  # The error may be that the folder cannot be written.
                    if self.folder.read().get("status") == "running":
                        self.folder.update(status="failed", cause=first_line(error))
            raise

    def write_settings(self) -> None:
        if footprint.holds_edited_settings(self.folder):
            console.note(f"{self.folder.path / 'args.json'} has been edited, and is left as it is.")
        else:
            self.folder.write_json("args.json", self._args_json)

    def write_ledger(self, trainer: ClmTrainer) -> None:
        data = self.job.data
        if isinstance(data.train, Stream):
            samples = self.job.workload.samples_before(max(trainer.state.global_step, self.job.workload.first_step))
            ledger.set_streamed(data.ledger, data.train.tallies(), data.train.cuts(), samples)
        data.ledger["train"]["passed_over_steps"] = trainer.facts.omitted_steps
        data.ledger["train"]["skipped_steps"] = run_state(trainer.state).get("skipped_steps", [])
        if not_computed := run_state(trainer.state).get("samples_without_target"):
            data.ledger["train"]["samples_not_computed"] = not_computed
        self.folder.write_json("ledger.json", data.ledger)

    def write_results(self, *, training: Mapping[str, float], evaluation: Mapping[str, float]) -> None:
        """Under the names that transformers' run_clm.py gives them."""
        if "eval_perplexity" in evaluation:
            evaluation = {**evaluation, "perplexity": evaluation["eval_perplexity"]}
        for name, results in (("train", training), ("eval", evaluation), ("all", {**training, **evaluation})):
            if results:
                self.folder.write_json(f"{name}_results.json", dict(sorted(results.items())))

    def write_trainer_state(self, state: TrainerState) -> None:
        as_trainer_saves_it = json.dumps(dataclasses.asdict(state), indent=2, sort_keys=True) + "\n"
        self.folder.write_text("trainer_state.json", as_trainer_saves_it)

    def write_report(self) -> None:
        from hf_clm.report.page import render_report

        try:
            self.folder.write_text("report.html", render_report([self.folder.path]))
        except Exception as error:  # The model is safe, and must not look lost for the sake of a chart.
            console.warn(f"report.html was not written: {first_line(error)}.")
