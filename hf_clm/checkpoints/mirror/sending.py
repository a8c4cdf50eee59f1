"""Bringing a mirror up to date with the run folder, so that a kill at any moment leaves a state that the run was in.

New files are entered in the index as loose, then sent, and then become its files in one write. Only after that does
anything go.
"""

import dataclasses
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

import xxhash

from hf_clm.checkpoints.held_files import HeldFiles
from hf_clm.checkpoints.mirror import claims, policy
from hf_clm.checkpoints.mirror import index as indexes
from hf_clm.checkpoints.mirror.index import DAMAGED, RECORDS_PART, Content, Index, incoming_key, part_of, prefix_of
from hf_clm.checkpoints.mirror.policy import Policy
from hf_clm.checkpoints.mirror.storage import SCRATCH, Storage
from hf_clm.checkpoints.mirror.survey import FolderChanged, Survey, Surveyor
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.errors import RunError
from hf_clm.system import console
from hf_clm.system.run_files import CHECKPOINT, FINAL, LOG_HISTORY, MANIFEST
from hf_clm.system.types import JsonObject

REPLACES = "replaces"  # The key in run.json for the runs that the user has started over from.
_CHUNK_BYTES = 2**20


class NotOurs(RunError):
    """The mirror holds work that this start must not replace."""


class Stopped(RunError):
    """Nobody waits for the sender any longer."""


@dataclass
class _Round:
    """What is sent in one go."""

    after: Index  # the mirror's state once it is done
    names: list[str]  # of the files to send
    is_last: bool  # No older checkpoint waits for a later round.


class Sender:
    """One thread sends. `missing`, `last_progress` and `stopped` are for any."""

    def __init__(self, folder: RunFolder, storage: Storage, keeping: Policy) -> None:
        self.folder = folder
        self.storage = storage
        self.policy = keeping
        self.last_progress = time.monotonic()
        self.stopped = threading.Event()
        self._surveyor = Surveyor(folder)
        self._name = uuid.uuid4().hex
        self._index = Index()  # as last read or written
        self._former_writer: str | None = None  # None until the mirror has been compared with the folder
        self._damaged_there: dict[str, Content] = {}
        self._mismatches: set[tuple[str, Content]] = set()
        self._damaged_here: set[tuple[str, Content]] = set()
        self._may_have_unfinished_writes = True

    def take_over(self, index: Index | None, damaged: Iterable[str] = ()) -> None:
        """The start has compared the mirror with the folder, and found these files damaged there."""
        self._index = index or Index()
        self._former_writer = self._index.writer
        self._damaged_there = {name: self._index.files[name] for name in damaged}

    @property
    def has_seen_mirror(self) -> bool:
        return self._former_writer is not None

    def send(self) -> bool:
        """One round. Returns whether the mirror is then up to date."""
        try:
            return self._send()
        except Exception:
            self._may_have_unfinished_writes = True
            raise

    def missing(self) -> dict[str, int]:
        """The parts that the mirror lacks as far as is known, with the bytes that are yet to go. It asks no server."""
        index = self._index
        survey = self._survey()
        if index.run_id != survey.record.get("tracker_id"):
            index = Index()
        missing = {}
        for part, files in survey.parts.items():
            sizes = [content.size for name, content in files.items() if index.files.get(name) != content]
            if sizes:
                missing[part] = sum(sizes)
        return missing

    def _send(self) -> bool:
        self._read_index()
        sizes = self.storage.sizes()
        if self._may_have_unfinished_writes and (self._index.loose or self._index.files):
            self.storage.discard_unfinished_writes([*self._index.loose, *self._index.incoming])
        self._may_have_unfinished_writes = False
        self._settle(sizes)
        self._drop_damaged()

        todo = self._plan(self._survey(), sizes)
        if todo.names or todo.after != self._index:
            self._carry_out(todo, sizes)
        self._settle(sizes)
        self._remove_loose(sizes)
        return todo.is_last

    # The index

    def _read_index(self) -> None:
        index = indexes.read(self.storage) or Index()
        if self._former_writer is None:
            self._refuse_other_work(index)
            self._former_writer = index.writer
        if index.writer not in ("", self._name, self._former_writer):
            raise NotOurs("another start has taken it over. Stop one of the two, or give it another mirror_to.")
        self._index = index

    def _refuse_other_work(self, index: Index) -> None:
        """The mirror could not be reached at the start."""
        record = self.folder.read()
        if index.run_id != record.get("tracker_id"):
            _refuse_another_run(index, record)
        elif index.holds_work and policy.is_ahead(index, self.folder):
            raise NotOurs("it holds a later state of this run. The next start continues from there.")

    def _write_index(self, index: Index) -> None:
        self._read_index()  # No service locks for us, so the time in which two starts can both write is kept short.
        self._go_on()
        index = dataclasses.replace(index, writer=self._name)
        indexes.write(self.storage, index)
        self._index = index
        self._former_writer = self._name

    def _go_on(self) -> None:
        if self.stopped.is_set():
            raise Stopped

    def _drop_damaged(self) -> None:
        """Otherwise a part that the run makes again with the same content would count as sent."""
        index = self._index
        damaged = [name for name, content in self._damaged_there.items() if index.files.get(name) == content]
        if damaged:
            after = _without(index, {part_of(name) for name in damaged})
            self._write_index(dataclasses.replace(after, loose=after.loose | dict.fromkeys(damaged, DAMAGED)))
        self._damaged_there = {}

    # Deciding

    def _survey(self) -> Survey:
        survey = self._surveyor.survey()
        if "identity" not in survey.record:  # The disk may be failing, and the mirror is then all that is left.
            raise NotOurs(f"{self.folder.path} has lost its run.json, so the mirror stays as it is.")
        for name, content in list(self._damaged_here):
            if survey.parts.get(part_of(name), {}).get(name) == content:
                del survey.parts[part_of(name)], survey.facts[part_of(name)]
        return survey

    def _plan(self, survey: Survey, sizes: dict[str, int]) -> _Round:
        """All but the older checkpoints goes at once. Those follow one by one, so that a new one need not wait."""
        before = self._index
        base = before
        if before.run_id != survey.record.get("tracker_id"):
            _refuse_another_run(before, survey.record)
            base = _without(before, {*before.facts, RECORDS_PART})

        def lacks(name: str, content: Content) -> bool:
            if base.files.get(name) != content or name not in sizes:
                return True
            return sizes[name] != content.size and CHECKPOINT.fullmatch(part_of(name)) is not None

        lacking = {part: [name for name in files if lacks(name, files[name])] for part, files in survey.parts.items()}
        local = indexes.checkpoints_among(survey.facts)
        needed = local[:1] + self.policy.needed_with(local[0], local) if local else []
        older = [each.path.name for each in local if each not in needed and lacking[each.path.name]]
        parts = [part for part in survey.parts if lacking[part] and part not in older]
        is_checkpoint_due = any(CHECKPOINT.fullmatch(part) for part in parts)
        if older and not is_checkpoint_due:
            parts.append(older.pop(0))

        after = _without(base, set(parts) - {RECORDS_PART})
        after = dataclasses.replace(
            after,
            record=survey.record,
            files=after.files | {name: content for part in parts for name, content in survey.parts[part].items()},
            facts=after.facts | {part: survey.facts[part] for part in parts if part in survey.facts},
        )
        kept = self.policy.kept(after.checkpoints(), survey.record)
        pruned = {each.path.name for each in after.checkpoints() if each not in kept} - survey.parts.keys()
        names = indexes.in_order_of_arrival(name for part in parts for name in lacking[part])
        return _Round(_without(after, pruned), names, is_last=not older)

    # Sending

    def _carry_out(self, todo: _Round, sizes: dict[str, int]) -> None:
        before, files = self._index, todo.after.files
        with self._hold(todo.names) as held:
            claims.refuse_obstacles(self.storage, before, sizes, todo.names)
            incoming = [name for name in todo.names if name in before.files]
            new = {name: files[name] for name in todo.names if name not in before.files}
            self._claim(new, sizes)
            for name in todo.names:
                key = name if name in new else incoming_key(files[name])
                if sizes.get(key) != files[name].size:  # Otherwise an earlier round got this far.
                    with held.open(name) if name in held.names else self._open(name) as file:
                        self.storage.write(key, self._verified_chunks(file, name, files[name]), files[name].size)
                    sizes[key] = files[name].size
                    self.last_progress = time.monotonic()
        former = before.loose | before.files
        loose = {key: content for key, content in former.items() if key not in files or key in incoming}
        self._write_index(dataclasses.replace(todo.after, incoming=incoming, loose=loose))

    def _hold(self, names: list[str]) -> HeldFiles:
        """Pruning then cannot spoil the round. It frees the disk when the round ends, as at once in an outage."""
        try:
            return HeldFiles(self.folder.path, [name for name in names if not name.startswith(f"{LOG_HISTORY}/")])
        except FileNotFoundError:
            raise FolderChanged from None

    def _open(self, name: str) -> BinaryIO:
        """For the files that never change, of which there may be thousands."""
        return open(self.folder.path / name, "rb")

    def _claim(self, new: dict[str, Content], sizes: dict[str, int]) -> None:
        """From here on, whatever lies under one of these names has that content."""
        loose = self._index.loose
        unclaimed = [name for name in new if loose.get(name) != new[name]]
        for name in reversed(unclaimed):
            if name in sizes:
                self._remove(name, sizes)
        if unclaimed:
            self._write_index(dataclasses.replace(self._index, loose=loose | new))

    def _verified_chunks(self, file: BinaryIO, name: str, content: Content) -> Iterator[bytes]:
        digest = xxhash.xxh3_128()
        while chunk := file.read(min(_CHUNK_BYTES, content.size - file.tell())):
            self._go_on()
            digest.update(chunk)
            yield chunk
            if content.size > _CHUNK_BYTES:  # A small file is read whole before any of it goes.
                self.last_progress = time.monotonic()
        if digest.hexdigest() != content.xxh3:
            self._note_mismatch(name, content)
            raise FolderChanged

    def _note_mismatch(self, name: str, content: Content) -> None:
        """The first time, the run may just have replaced the file."""
        if (name, content) in self._mismatches and part_of(name) != RECORDS_PART:
            self._damaged_here.add((name, content))
            console.warn(f"{self.folder.path / name} has been altered, so {in_words(part_of(name))} is not mirrored.")
        self._mismatches.add((name, content))

    # Tidying up

    def _settle(self, sizes: dict[str, int]) -> None:
        """Give the incoming files their names."""
        index = self._index
        if not index.incoming:
            return
        names = indexes.in_order_of_arrival(index.incoming)
        claims.refuse_obstacles(self.storage, index, sizes, names)
        for name in names:
            if name == prefix_of(part_of(name)) + MANIFEST:  # Its folder is about to hold files of two versions.
                self._remove(name, sizes)
        for name in names:
            self._go_on()
            if index.key_of(name) in sizes:
                self.storage.copy(index.key_of(name), name)
                sizes[name] = index.files[name].size
                self.last_progress = time.monotonic()
            else:  # Someone has removed it. Its absence has it sent again.
                self._remove(name, sizes)
        loose = {key: content for key, content in index.loose.items() if key not in index.files}
        self._write_index(dataclasses.replace(index, incoming=[], loose=loose))

    def _remove_loose(self, sizes: dict[str, int]) -> None:
        index = self._index
        for key in reversed(indexes.in_order_of_arrival(index.loose)):
            if key in sizes and claims.is_ours(self.storage, index, key, sizes[key]):
                self._remove(key, sizes)
        for key in [key for key in sizes if key.startswith(f"{SCRATCH}/")]:
            self._remove(key, sizes)
        if index.loose:
            self._write_index(dataclasses.replace(index, loose={}))

    def _remove(self, key: str, sizes: dict[str, int]) -> None:
        self._go_on()
        self.storage.remove(key)
        sizes.pop(key, None)


def in_words(part: str) -> str:
    return {FINAL: "the final model", RECORDS_PART: "the records"}.get(part, part)


def _refuse_another_run(index: Index, record: JsonObject) -> None:
    if index.holds_work and index.run_id not in record.get(REPLACES, []):
        raise NotOurs("it holds a different run. Choose another mirror_to.")


def _without(index: Index, parts: set[str]) -> Index:
    """Their files become loose."""
    gone = {name: content for name, content in index.files.items() if part_of(name) in parts}
    return dataclasses.replace(
        index,
        files={name: content for name, content in index.files.items() if name not in gone},
        facts={part: facts for part, facts in index.facts.items() if part not in parts},
        loose=index.loose | gone,
    )
