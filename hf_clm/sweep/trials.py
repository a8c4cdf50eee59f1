"""A sweep's list of trials: those in its record, brought into line with what is asked for today."""

import itertools
import os
from pathlib import Path

from hf_clm.config import args_file, entries
from hf_clm.config.layer import kind_of_key
from hf_clm.config.registry import SECRETS, all_options
from hf_clm.config.settings import Settings
from hf_clm.errors import UserError
from hf_clm.report.files import read_object
from hf_clm.sweep.request import SweepRequest, described
from hf_clm.system import disk
from hf_clm.system.sweep_record import SweepRecord, Trial
from hf_clm.system.types import Json, JsonObject

_MIRROR_KEYS = ("mirror_to", "mirror_wait_minutes")


class Trials:
    """Nothing here writes to the disk."""

    def __init__(self, request: SweepRequest, stored: SweepRecord | None, *, retry_failed: bool) -> None:
        self.request = request
        self.folder = request.folder
        # A key that is swept no longer stays, since the earlier trials differ in it.
        self.keys = list(dict.fromkeys([*(each.key for each in request.space), *(stored.keys if stored else [])]))
        self.all = [trial for trial in (stored.trials if stored else []) if self._complete_values(trial)]
        for trial in self.all:
            if self._starts_again(trial, retry_failed=retry_failed):
                trial.state, trial.error, trial.failed_with = "waiting", None, None
        self.wanted = list(self.all)  # without those of an earlier grid, which are ranked and not continued
        if request.is_grid:
            self.wanted = self._trials_of_grid()
        self.all = [trial for trial in self.all if trial in self.wanted or trial.state != "waiting"]

    def add(self, swept: JsonObject) -> Trial:
        unswept = {key: self._unswept_value(key, self.request.shared.given) for key in self.keys if key not in swept}
        trial = Trial(self.free_name(), values=swept | unswept)
        self.all.append(trial)
        self.wanted.append(trial)
        return trial

    def free_name(self) -> str:
        """The first for which the folder has neither a trial nor a file of the user's."""
        taken = {trial.name for trial in self.all}
        names = (f"trial-{number}" for number in itertools.count(1) if f"trial-{number}" not in taken)
        return next(name for name in names if not any(map(os.path.lexists, (self.folder / name, self.log(name)))))

    def log(self, name: str) -> Path:
        return self.folder / f"{name}.log"

    def settings_of(self, trial: Trial) -> Settings:
        try:
            return self.request.settings_of_trial(trial.name, trial.values)
        except UserError as error:
            raise UserError(f"with {described(trial.values)}, as in {self.folder / trial.name}: {error}") from error

    def digest(self, values: JsonObject) -> str:
        """It is the same for all swept values that amount to the same settings."""
        try:
            in_effect = self.request.settings_of(values).in_effect
        except UserError:  # Optuna may choose values that do not go together.
            in_effect = {**self.request.shared.in_effect, "sweep": values}
        stated = {}
        for key, value in in_effect.items():
            is_default = key in all_options() and value == all_options()[key].default
            if not is_default and key not in (*SECRETS, "output_dir", "run_name", "max_minutes", *_MIRROR_KEYS):
                stated[key] = args_file.to_json_value(value)
        return disk.digest_of(stated)

    def _complete_values(self, trial: Trial) -> bool:
        """Give a trial the values that it had of the newly swept keys. False if it never got far enough to show."""
        new_keys = [key for key in self.keys if key not in trial.values]
        path = self.folder / trial.name / "args.json"
        if new_keys and not path.exists():
            return False
        given = args_file.given_keys(read_object(path), label=str(path)) if new_keys else {}
        trial.values |= {key: self._unswept_value(key, given) for key in new_keys}
        return True

    def _unswept_value(self, key: str, given: JsonObject) -> Json:
        file = self.request.file
        is_variable = kind_of_key(key) == "unknown"
        if is_variable and file is not None:
            return file.mapping(is_wanted=lambda name: name == key).get(key)
        return entries.value_of(given, key)

    def _starts_again(self, trial: Trial, *, retry_failed: bool) -> bool:
        if trial.state == "failed":
            return retry_failed or trial.failed_with != self.digest(trial.values)
        return trial.has_ended and not (self.folder / trial.name).exists()

    def _trials_of_grid(self) -> list[Trial]:
        by_digest = {self.digest(trial.values): trial for trial in self.all}
        wanted = []
        for swept in self.request.foreseen:
            digest = self.digest(swept)
            if digest not in by_digest:
                by_digest[digest] = self.add(swept)
            if by_digest[digest] not in wanted:
                wanted.append(by_digest[digest])
        return wanted
