"""Copying a run's files from its mirror into its folder. Each is verified, and gets its name from RunFolder."""

import io
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import xxhash

from hf_clm.checkpoints import catalog, manifests
from hf_clm.checkpoints.catalog import Checkpoint
from hf_clm.checkpoints.mirror.index import RECORDS_PART, Index, prefix_of
from hf_clm.checkpoints.mirror.policy import Policy
from hf_clm.checkpoints.mirror.sending import in_words
from hf_clm.checkpoints.mirror.storage import Storage
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.errors import UserError
from hf_clm.system import console, disk
from hf_clm.system.run_files import CHECKPOINT, FINAL, MANIFEST, MODEL_CARD

_ATTEMPTS = 2  # A file may be harmed on its way, and be whole in the mirror.


class Fetcher:
    def __init__(self, folder: RunFolder, storage: Storage, index: Index) -> None:
        self.folder = folder
        self.storage = storage
        self.index = index
        self.damaged: list[str] = []  # The run may replace these in the mirror.

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return self.storage.sizes()

    def fetch_all_but_checkpoints(self) -> None:
        """In this order, a kill leaves the folder behind its mirror, so that the next start does it again."""
        self._fetch_records_but_the_last()
        for part in sorted(self.index.facts, key=lambda part: part == FINAL):
            if not CHECKPOINT.fullmatch(part):
                self._warn(part, self._fetch_model(part))
        self.folder.write_json("run.json", self.index.record)

    def fetch_records(self) -> None:
        self._fetch_records_but_the_last()
        self.folder.write_json("run.json", self.index.record)

    def _fetch_records_but_the_last(self) -> None:
        """run.json says whose the folder's models are, so a folder without any gets it at once."""
        folder = self.folder
        folder.clear_leftovers()
        if not catalog.models(folder.path):
            if folder.read():
                folder.start_over()
            folder.write_json("run.json", self.index.record)
        for name in self.index.files_of(RECORDS_PART):
            self._fetch_record(name)

    def fetch_checkpoints(self, keeping: Policy) -> None:
        """The newest whole one, unless the folder has as new a one, and those that the run may need beside it."""
        path = self.folder.path
        local = catalog.newest_whole(catalog.current(path, self.folder.read())).checkpoint
        abandoned = self.folder.read().get("abandoned", [])
        current = [each for each in self.index.current_checkpoints() if each.sequence not in abandoned]
        problems = []
        for checkpoint in current:
            if local and (local.sequence, local.step) >= (checkpoint.sequence, checkpoint.step):
                break
            problem = self._fetch_model(checkpoint.path.name) if checkpoint.resumable else "save_only_model wrote it"
            if problem is None:
                local = Checkpoint.at(path / checkpoint.path.name)
                break
            problems.append(f"cannot use {self.storage.at(checkpoint.path.name)}: {problem}.")
        if problems and local is None:
            lines = "".join(f"  {problem}\n" for problem in problems)
            raise UserError(
                f"the mirror {self.storage} has checkpoints, but none is whole:\n{lines}Restore one from a copy, "
                "choose another run_name, or start over with `--overwrite_output_dir --resume_from_checkpoint false`."
            )
        for problem in problems:
            console.warn(problem)
        for checkpoint in keeping.needed_with(local, current) if local else []:
            self.fetch_if_absent(checkpoint.path.name)

    def fetch_if_absent(self, part: str) -> None:
        if part in self.index.facts and not (self.folder.path / part / MANIFEST).exists():
            self._warn(part, self._fetch_model(part))

    def _warn(self, part: str, problem: str | None) -> None:
        if problem:
            console.warn(f"cannot use {in_words(part)} in {self.storage}: {problem}.")

    def _fetch_record(self, name: str) -> None:
        path = self.folder.path / name
        if name == "run.json" or self._is_here(name):
            return
        if name == "args.json" and path.exists() and not self.folder.written().owns(name):  # The user has edited it.
            return
        content = io.BytesIO()
        problem = self._download(name, content, on_progress=lambda count: None)
        self._warn(RECORDS_PART, problem)
        if problem is None:
            self.folder.write_text(name, content.getvalue().decode("utf-8", errors="replace"))

    def _is_here(self, name: str) -> bool:
        path, content = self.folder.path / name, self.index.files[name]
        return path.is_file() and path.stat().st_size == content.size and disk.file_digest(path) == content.xxh3

    def _fetch_model(self, part: str) -> str | None:
        """Returns what is wrong with it in the mirror, if anything."""
        prefix, files = prefix_of(part), self.index.files_of(part)
        if all(self._is_here(name) for name in files):
            return None
        if part != FINAL:  # The final model may join a file of the user's that is the same.
            self.folder.refuse_collisions([part, *files])
        size = sum(content.size for content in files.values())
        console.say(f"Fetching {in_words(part)} ({console.size(size)}) from {self.storage}.")

        self.folder.open_staging(part)
        with self.folder.writing(part) as staged:
            problem = self._download_model(part, staged, size)
            if problem is None:
                present = [name for name in files if (staged / name.removeprefix(prefix)).exists()]
                self.folder.publish_copy(part, {name.removeprefix(prefix): files[name].xxh3 for name in present})
                return None
        self.folder.discard_staging(part)
        if CHECKPOINT.fullmatch(part):
            self.damaged += files
        return problem

    def _download_model(self, part: str, staged: Path, size: int) -> str | None:
        prefix, files = prefix_of(part), self.index.files_of(part)
        is_slow = size > 2**30
        with console.progress(part, size, disable=not is_slow, unit="B", unit_scale=True, leave=False) as bar:
            # The small files go first, so that most damage shows before much has been fetched.
            for name in sorted(files, key=lambda name: files[name].size):
                path = staged / name.removeprefix(prefix)
                path.parent.mkdir(parents=True, exist_ok=True)
                with open(path, "wb") as file:
                    problem = self._download(name, file, on_progress=bar.update)
                if problem and path.name == MODEL_CARD:  # It is the user's to edit, also in the mirror.
                    path.unlink()
                elif problem:
                    if name.endswith(".safetensors"):
                        self.damaged.append(name)
                    return problem
        return self._unlike_manifest(part, staged)

    def _unlike_manifest(self, part: str, staged: Path) -> str | None:
        """The files have the checksums of the index, which must be those of the manifest."""
        manifest = manifests.read_manifest(staged)
        if manifest is None:
            return f"its {MANIFEST} is unreadable"
        for name, listed in manifest["files"].items():
            content = self.index.files.get(prefix_of(part) + name)
            if content is None and not (part == FINAL and "/" in name):
                return f"{name} is missing"
            is_verified = CHECKPOINT.fullmatch(part) or name.endswith(".safetensors")
            if content and is_verified and content.xxh3 != listed.get("xxh3"):
                return f"{name} has been altered"
        return None

    def _download(self, name: str, file: BinaryIO, on_progress: Callable[[int], object]) -> str | None:
        """Returns what is wrong with it, if anything."""
        key, content = self.index.key_of(name), self.index.files[name]
        if key not in self._sizes:
            return f"{name} is missing"
        if self._sizes[key] != content.size:
            return f"{name} has the wrong size"
        for _ in range(_ATTEMPTS):
            file.seek(0)
            file.truncate()
            digest = xxhash.xxh3_128()
            for chunk in self.storage.read(key, content.size):
                digest.update(chunk)
                file.write(chunk)
                on_progress(len(chunk))
            if digest.hexdigest() == content.xxh3:
                return None
        return f"{name} has been altered"
