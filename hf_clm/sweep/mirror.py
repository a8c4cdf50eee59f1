"""A sweep's mirror holds its record, and a folder for each trial. A trial mirrors itself, as any run does."""

import contextlib
from pathlib import Path

from hf_clm.checkpoints import catalog
from hf_clm.checkpoints.mirror import index as indexes
from hf_clm.checkpoints.mirror import place
from hf_clm.checkpoints.mirror.background import cause_of
from hf_clm.checkpoints.mirror.fetching import Fetcher
from hf_clm.checkpoints.mirror.index import Index, is_inner_name
from hf_clm.checkpoints.mirror.policy import Policy
from hf_clm.checkpoints.mirror.sending import Sender
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.config.settings import Settings
from hf_clm.errors import RunError, UserError
from hf_clm.job import mirror_start, mirroring
from hf_clm.system import console, sweep_record, urls
from hf_clm.system.sweep_record import SweepRecord, Trial
from hf_clm.system.urls import Refused, Unreachable

_SCORED = ("finished", "pruned")


class SweepMirror:
    """`settings` are any trial's, and have a mirror_to."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self.folder = folder
        self.storage = place.of_folder(settings.get("mirror_to"), folder)
        self.settings = settings

    def later_record(self) -> SweepRecord | None:
        """The mirror's record, if the sweep has got further there. It raises what should be found at the start."""
        urls.begin_job(urls.Access(token=self.settings.get("token")))
        here = sweep_record.read(self.folder)
        try:
            there = self._record()
            self.storage.check_writing()
        except Refused as error:
            raise UserError(f"mirror_to: {error}") from None
        except Unreachable as error:
            if here is None:
                raise mirror_start.cannot_tell(error) from None
            console.warn(f"the mirror {self.storage} cannot be reached: {cause_of(error)} The sweep goes on.")
            return None
        return there if there and self._is_later(there, here) else None

    def fetch(self, record: SweepRecord) -> None:
        """Of the trials that have a score this takes the records, which rank them. The others fetch for themselves."""
        for trial in record.trials:
            if trial.state in _SCORED:
                fetcher = self._fetcher(trial)
                if fetcher.index.record.get("status") != "finished":  # Its end had not been sent.
                    trial.state = "started"
                elif mirror_start.is_behind(fetcher.folder, fetcher.index):
                    with fetcher.folder.locked():
                        fetcher.fetch_records()
        sweep_record.write(self.folder, record)

    def fetch_result(self, trial: Trial) -> None:
        if catalog.final_model_problem(self.folder / trial.name) is not None:
            fetcher = self._fetcher(trial)
            if fetcher.index.run_id == fetcher.folder.read().get("tracker_id"):
                with fetcher.folder.locked():
                    fetcher.fetch_all_but_checkpoints()

    def send_record(self) -> None:
        content = (self.folder / sweep_record.FILE).read_bytes()
        here, there = sweep_record.parse(content, str(self.folder)), self._record()
        if there is None or (there != here and not self._is_later(there, here)):
            self.storage.write_bytes(sweep_record.FILE, content)

    def try_to_send_record(self) -> None:
        """For a trial, whose own mirror reports any trouble."""
        with contextlib.suppress(UserError, RunError):
            self.send_record()

    def send_what_is_left(self, trials: list[Trial]) -> str | None:
        """A trial may have ended in an outage, or before mirror_to was set. Returns what the mirror still lacks."""
        scored = [trial for trial in trials if trial.state in _SCORED and catalog.models(self.folder / trial.name)]
        keeping = Policy(limit=self.settings.get("save_total_limit"))
        for number, trial in enumerate(scored):
            sender = Sender(RunFolder(self.folder / trial.name), self.storage.below(trial.name), keeping)
            if lack := mirroring.send_all(sender, patience=60 * self.settings.get("mirror_wait_minutes")):
                later = ", ".join(each.name for each in scored[number + 1 :])
                return f"{lack} It has not been checked for {later}." if later else lack
        try:
            self.send_record()
        except (Refused, Unreachable) as error:
            return f"the mirror {self.storage} lacks {sweep_record.FILE}: {cause_of(error)}"
        return None

    def _record(self) -> SweepRecord | None:
        content = self.storage.read_bytes(sweep_record.FILE)
        if content is None:
            if self.storage.read_bytes(indexes.FILE) is not None:
                raise UserError(f"the mirror {self.storage} holds a run. Choose another output_dir or mirror_to.")
            return None
        record = sweep_record.parse(content, self.storage.location)
        for trial in record.trials:
            if not isinstance(trial.name, str) or not is_inner_name(trial.name) or "/" in trial.name:
                raise UserError(f"{self.storage.at(sweep_record.FILE)} is damaged: {trial.name!r} is no trial's name.")
        return record

    def _is_later(self, there: SweepRecord, here: SweepRecord | None) -> bool:
        if here is None:
            return True
        theirs = {trial.name: trial.values for trial in there.trials if trial.state != "waiting"}
        for trial in here.trials:
            values = theirs.get(trial.name, {})
            if any(trial.values[key] != values[key] for key in trial.values.keys() & values.keys()):
                raise UserError(
                    f"the mirror {self.storage} holds a different sweep: its {trial.name} has other values. "
                    "Choose another output_dir or mirror_to."
                )
        return _progress(there) > _progress(here)

    def _fetcher(self, trial: Trial) -> Fetcher:
        storage = self.storage.below(trial.name)
        return Fetcher(RunFolder(self.folder / trial.name), storage, indexes.read(storage) or Index())


def _progress(record: SweepRecord) -> tuple[int, int]:
    states = [trial.state for trial in record.trials]
    return sum(state != "waiting" for state in states), sum(state in _SCORED for state in states)
