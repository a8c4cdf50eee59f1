"""A corpus that is being prepared, as one of its workers sees it."""

import contextlib
import errno
import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic, sleep

from transformers import PreTrainedTokenizerBase

from hf_clm.data.ledger import describe_skipped
from hf_clm.data.prepared import finishing, layout, manifest, progress
from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.prepared.manifest import Manifest
from hf_clm.data.prepared.units import remove_unit, unit_notes, whole_units
from hf_clm.data.reading.inputs import Input
from hf_clm.data.sharding.completing import sources_to_finish
from hf_clm.data.sharding.contents import check_unchanged
from hf_clm.data.sharding.notes import UnitNotes, read_notes
from hf_clm.data.sharding.plan import Plan
from hf_clm.data.sharding.tokenizing import SourceWork
from hf_clm.data.store.encoder import Encoder
from hf_clm.errors import RunError, UserError
from hf_clm.system import console

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NOTES_READ_AT_ONCE = 16
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 60  # torchrun waits five times as long for the other nodes.
_PATIENCE_SECONDS = 3600


@dataclass
class Draft:
    folder: CorpusFolder
    plan: Plan
    inputs: Sequence[Sequence[Input]]  # This and the encoders have an entry for each source.
    encoders: Sequence[Encoder]
    tokenizer: PreTrainedTokenizerBase | None
    scratch: Path | None = None  # a local folder, where the corpus is at a URL

    @property
    def work(self) -> list[int]:
        return [unit.work for unit in self.plan.units]

    def is_whole(self, whole: set[int]) -> bool:
        return whole.issuperset(range(len(self.plan.units)))

    def check_files(self, whole: set[int]) -> None:
        check_unchanged(self.plan, self.inputs, whole.intersection(range(len(self.plan.units))), self.folder)

    def write(self, numbers: Sequence[int], quiet: bool) -> int:
        """Write these units, and return how many tokens they have."""
        units = self.plan.units
        tokens = 0

        def on_written(number: int, tokens_of_unit: int) -> None:
            nonlocal tokens
            tokens += tokens_of_unit
            bar.update(units[number].work)

        total = sum(units[number].work for number in numbers)
        with console.progress("Preparing", total, unit="B", unit_scale=True, disable=quiet or not numbers) as bar:
            for source, of_source in itertools.groupby(numbers, key=lambda number: units[number].source):
                work = SourceWork(
                    plan=self.plan,
                    inputs=self.inputs[source],
                    encoder=self.encoders[source],
                    folder=self.folder,
                    scratch=self.scratch,
                    on_written=on_written,
                )
                work.write_units(list(of_source))
        return tokens

    def wait_for(self, numbers: Sequence[int]) -> None:
        """Until other workers have written these units and, if no other is missing, have finished the corpus.

        It gives up when they have written nothing for an hour.
        """
        seen: set[int] = set()
        last_progress = monotonic()
        pause = _FIRST_PAUSE_SECONDS
        while not finishing.is_finished(self.folder) and monotonic() - last_progress < _PATIENCE_SECONDS:
            whole = whole_units(self.folder)
            if whole.issuperset(numbers) and not self.is_whole(whole):
                return
            if whole.intersection(numbers) != seen:
                seen = whole.intersection(numbers)
                last_progress = monotonic()
            sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)

    def finish(self, again: bool) -> Manifest:
        """Every unit must be there. `again` is for a finished corpus of which units have been written anew."""
        if again or not finishing.is_finished(self.folder) or self._has_lost_files():
            self.check_files(set(range(len(self.plan.units))))
            sources = self.sources_to_finish()
            for source in sources:
                _require_tokens(source)
            with unless_overtaken(self.folder):
                finishing.finish(self.folder, sources, self.tokenizer, scratch=self.scratch)
        with contextlib.suppress(OSError):  # A finished corpus may be read-only.
            self.folder.remove_tree(progress.FOLDER)
            self.folder.remove_tree(layout.PARTIAL)
        return manifest.read(self.folder)

    def sources_to_finish(self) -> list[finishing.SourceToFinish]:
        """A unit that turns out to be cut off is written again."""
        read = partial(read_notes, self.folder, plan_digest=self.plan.digest)
        with ThreadPoolExecutor(_NOTES_READ_AT_ONCE) as pool:
            found = list(pool.map(read, range(len(self.plan.units))))
        all_notes = []
        for number, notes in enumerate(found):
            if notes is None:
                console.warn(f"{self.folder.label_of(layout.unit_name(number))} is damaged, and is made again.")
                remove_unit(self.folder, number)
                self.write([number], quiet=True)
            all_notes.append(notes or UnitNotes.from_json(unit_notes(self.folder, number)))
        return sources_to_finish(self.plan, all_notes, self.encoders, self.folder)

    def _has_lost_files(self) -> bool:
        """Of those that finishing writes."""
        stored = manifest.read(self.folder)
        of_sources = {f"{source['folder']}/{name}" for source in stored["sources"] for name in source["files"]}
        return not (
            self.folder.exists(layout.LEDGER)
            and of_sources.issubset(self.folder.names_under(layout.SOURCES))
            and set(stored["tokenizer"] or {}).issubset(self.folder.names_under(layout.TOKENIZER))
        )


@contextlib.contextmanager
def errors_named(folder: CorpusFolder) -> Iterator[None]:
    """Readers name their own errors, so any that is left is the folder's."""
    try:
        yield
    except OSError as error:
        problem = f"cannot write the corpus {folder.label}: {os.strerror(error.errno) if error.errno else error}."
        if error.errno in _NO_ROOM:
            raise RunError(f"{problem} Free space, and run the same command to continue.") from error
        raise UserError(f"{problem} Give --to a folder that can be written.") from error


@contextlib.contextmanager
def unless_overtaken(folder: CorpusFolder) -> Iterator[None]:
    """A worker that finishes the corpus removes what others are staging, and their work is then not needed."""
    try:
        yield
    except (FileNotFoundError, FileExistsError):  # Making a folder raises the second if it is removed meanwhile.
        if not finishing.is_finished(folder):
            raise


def _require_tokens(source: finishing.SourceToFinish) -> None:
    tally = source.tally
    if tally.tokens:
        return
    why = f"all its rows were skipped ({describe_skipped(tally.skipped)})" if tally.skipped else "it has no rows"
    advice = f"The first: {tally.first_bad[0]}" if tally.first_bad else "Check the files."
    raise UserError(f"{source.label}: the data set is empty: {why}. {advice}")
