"""Finding what of a run folder belongs in its mirror, while the run goes on changing that folder."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from hf_clm.checkpoints import catalog, manifests
from hf_clm.checkpoints.mirror.index import RECORDS_PART, Content, facts_in, is_inner_name, part_of, prefix_of
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.system.run_files import CHECKPOINT, FINAL, MANIFEST, MODEL_CARD, PROFILE
from hf_clm.system.types import JsonObject

_READ_BYTES = 2**20


class FolderChanged(Exception):
    """The run has changed a file since it was looked at. Looking again helps."""


@dataclass
class Survey:
    """The state of the folder at one moment."""

    record: JsonObject  # run.json
    parts: dict[str, dict[str, Content]] = field(default_factory=dict)  # each one's files
    facts: dict[str, JsonObject] = field(default_factory=dict)


class Surveyor:
    """It only reads, and of weights it reads nothing."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._measured: dict[str, tuple[tuple[int, ...], Content]] = {}  # by name, with the file's stamp then

    def survey(self) -> Survey:
        """Checkpoints come first, so that the exports and logs that are found after them reach at least as far."""
        path = self.folder.path
        survey = Survey(self.folder.read())
        try:
            for checkpoint in catalog.current(path, survey.record):
                self._add_model(survey, checkpoint.path.name)
            written = self.folder.written()
            for name in written.checksums:
                part = part_of(name)
                if name == prefix_of(part) + MANIFEST and not CHECKPOINT.fullmatch(part) and written.owns(name):
                    self._add_model(survey, part)
            records = [name for name in written.checksums if part_of(name) == RECORDS_PART]
            survey.parts[RECORDS_PART] = {
                name: self._measure(name)
                for name in records
                if not name.startswith(f"{PROFILE}/") and (self._is_as_measured(name) or written.owns(name))
            }
        except FileNotFoundError:
            raise FolderChanged from None
        if self.folder.read() != survey.record:
            raise FolderChanged
        return survey

    def _add_model(self, survey: Survey, part: str) -> None:
        """Unless it is not whole. The user may edit an export's settings and its card, and they go as they are."""
        prefix = prefix_of(part)
        place = self.folder.path / prefix
        if not (place / MANIFEST).is_file():
            return
        files = {prefix + MANIFEST: self._measure(prefix + MANIFEST)}
        manifest = manifests.read_manifest(place)
        if manifest is None or "step" not in manifest:
            return
        for name, listed in manifest["files"].items():
            if not is_inner_name(name) or part_of(prefix + name) != part:
                return
            if not (place / name).is_file():
                if part == FINAL and "/" in name:  # The final model loads without its subfolders.
                    continue
                return
            if CHECKPOINT.fullmatch(part) or name.endswith(".safetensors"):
                files[prefix + name] = Content(listed.get("bytes"), listed.get("xxh3"))
                if (place / name).stat().st_size != listed.get("bytes"):
                    return
            else:
                files[prefix + name] = self._measure(prefix + name)
        for card in {(Path(name).parent / MODEL_CARD).as_posix() for name in files}:
            if (self.folder.path / card).is_file() and not CHECKPOINT.fullmatch(part):
                files[card] = self._measure(card)
        if self._measure(prefix + MANIFEST) != files[prefix + MANIFEST]:
            raise FolderChanged
        survey.parts[part] = files
        survey.facts[part] = facts_in(manifest)

    def _is_as_measured(self, name: str) -> bool:
        path = self.folder.path / name
        return name in self._measured and path.is_file() and self._measured[name][0] == _stamp(path.stat())

    def _measure(self, name: str) -> Content:
        """Of a log that grows meanwhile, this is its beginning."""
        with open(self.folder.path / name, "rb") as file:
            stamp = _stamp(os.fstat(file.fileno()))
            if name in self._measured and self._measured[name][0] == stamp:
                return self._measured[name][1]
            digest = xxhash.xxh3_128()
            while chunk := file.read(_READ_BYTES):
                digest.update(chunk)
            content = Content(file.tell(), digest.hexdigest())
        self._measured[name] = (stamp, content)
        return content


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
