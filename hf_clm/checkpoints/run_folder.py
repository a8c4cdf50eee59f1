"""The one owner of a run's folder. No other code writes, replaces, truncates or removes a file there.

It changes only what its record shows that a run wrote, and never a file that the run reads. Models are written by
others, into a staging folder that it hands out, and get their names here.
"""

import contextlib
import filecmp
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hf_clm.checkpoints import atomic, collisions, lock
from hf_clm.checkpoints.collisions import files_under
from hf_clm.checkpoints.write_errors import write_error
from hf_clm.errors import RunError, UserError
from hf_clm.system import disk, ownership
from hf_clm.system.ownership import NUMBERED, Written

FORMAT_VERSION = 1
FINAL = "model"  # the name under which the final model is staged; its files go into the run folder itself
RECORDS = ("run.json", "passes.json", "args.json", "ledger.json", *ownership.LOGS, "report.html")
_LOADED_BY = ("config.json", "adapter_config.json")  # without these, half a model cannot be taken for a whole one
_HALF_WRITTEN = re.compile(r"_.+\.(jsonl?|html|md)\.[0-9a-f]{8}\.partial")


def is_result(name: str) -> bool:
    return name == "trainer_state.json" or name.endswith("_results.json")


class RunFolder:
    """`reads` has the key that names each of the run's input files."""

    def __init__(self, path: Path, reads: Mapping[Path, str] | None = None) -> None:
        self.path = path
        here, resolved = path.resolve(), {file.resolve(): key for file, key in (reads or {}).items()}
        self.inputs = {
            file.relative_to(here).as_posix(): key for file, key in resolved.items() if file.is_relative_to(here)
        }
        self._has_written = False
        self._first_lines: dict[str, str] = {}  # the checksum by which each log was last found to be ours

    # Asking

    def written(self) -> Written:
        return ownership.read(self.path)

    def read(self, name: str = "run.json") -> dict[str, Any]:
        try:
            record = disk.read_json(self.path / name)
            newer = record["format_version"] > FORMAT_VERSION
        except (OSError, ValueError, KeyError, TypeError):
            return {}
        if newer:
            raise UserError(
                f"{self.path} was written by a newer hf-clm (format {record['format_version']}). Upgrade hf-clm."
            )
        return record

    def refuse_collisions(self, names: Iterable[str]) -> None:
        if found := collisions.obstacles(self.written(), self.inputs, names):
            raise collisions.refusal(found)

    def refuse_to_remove_inputs(self) -> None:
        if found := self.own_inputs():
            raise collisions.refusal([f"{self.path / name}, which it reads as {key}" for name, key in found], "remove")

    def own_inputs(self) -> list[tuple[str, str]]:
        """The inputs that a run wrote here, such as an export that is now the base model, each with its key."""
        written = self.written()
        return list({(Path(name).parts[0], key): None for name, key in self.inputs.items() if written.owns(name)})

    def is_all_ours(self, name: str) -> bool:
        """Whether the run may remove every file in this folder."""
        return self._removable(self.written(), name) == files_under(self.path, name)

    def _removable(self, written: Written, name: str) -> list[str]:
        return [file for file in files_under(self.path, name) if file not in self.inputs and written.owns(file)]

    # Holding

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        created = [path for path in (self.path, *self.path.parents) if not path.exists()]
        lock_is_new = not os.path.lexists(self.path / lock.NAME)
        with lock.take(self.path):
            try:
                yield
            finally:
                if lock_is_new and not self._has_written:  # a refusal leaves nothing behind
                    with contextlib.suppress(OSError):
                        (self.path / lock.NAME).unlink()
                        for path in created:
                            path.rmdir()

    def restore_replaced(self) -> None:
        """A kill may come between moving a folder aside and putting its successor in place."""
        for name in self.written().scratch:
            former = self.path / name.removeprefix("_replaced-")
            if name.startswith("_replaced-") and (self.path / name).exists() and not os.path.lexists(former):
                ownership.enter(self.path)  # an older release's files are recognised only where they lie now
                (self.path / name).rename(former)

    def clear_leftovers(self) -> None:
        self.restore_replaced()
        for name in self.written().scratch:
            ownership.enter(self.path)  # it may hold the proof of an older release's files
            self._close_scratch(name)
        for path in self.path.glob("_*.partial"):
            if _HALF_WRITTEN.fullmatch(path.name):
                path.unlink()

    # Files

    def write_text(self, name: str, text: str) -> None:
        self.refuse_collisions([name])
        content = text.encode()
        if name in ownership.LOGS:
            content = b"".join(content.partition(b"\n")[:2])
        ownership.enter(self.path, files={name: ownership.checksum_of(content)})
        self._has_written = True
        (self.path / name).parent.mkdir(exist_ok=True)
        disk.write_text(self.path / name, text, scratch_folder=self.path)

    def write_json(self, name: str, value: Mapping[str, Any]) -> None:
        self.write_text(name, disk.to_json(value, indent=2) + "\n")

    def update(self, name: str = "run.json", /, **changes: Any) -> None:
        self.write_json(name, {**self.read(name), "format_version": FORMAT_VERSION, **changes})

    def append(self, log: str, record: Mapping[str, Any]) -> None:
        path, line = self.path / log, disk.to_json(record) + "\n"
        if not path.is_file() or path.stat().st_size == 0:
            self.write_text(log, line)
            return
        first_line = ownership.checksum(path)
        if self._first_lines.get(log) != first_line:
            self.refuse_collisions([log])
            self._first_lines[log] = first_line
        with open(path, "a", encoding="utf-8") as file:
            file.write(line)

    def rewind(self, log: str, stays: Callable[[dict[str, Any]], bool]) -> None:
        """Cut lines off the end of a log of ours until one stays. A line that a kill left unfinished never does."""
        if not self._removable(self.written(), log):
            return
        data = (self.path / log).read_bytes()
        end = data.rfind(b"\n") + 1
        while end:
            start = data.rfind(b"\n", 0, end - 1) + 1
            with contextlib.suppress(ValueError, KeyError, TypeError):
                if stays(json.loads(data[start:end])):
                    break
            end = start
        if end == 0:
            self.write_text(log, "")
        elif end < len(data):
            os.truncate(self.path / log, end)

    # Checkpoints, exports and the final model

    def staging(self, name: str) -> Path:
        """The leading underscore keeps it out of Trainer's search for checkpoints and out of uploads."""
        return self.path / f"_partial-{name}"

    def open_staging(self, name: str) -> None:
        if "sequence" in (atomic.read_manifest(self.path) or {}):
            raise UserError(f"{self.path} is a checkpoint, which a model would replace. Save it to another folder.")
        with self.writing(name):
            self._open_scratch(self.staging(name).name).mkdir()

    def discard_staging(self, name: str) -> None:
        if self.staging(name).name in self.written().scratch:
            self._close_scratch(self.staging(name).name)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields the staging folder, once it has been opened. A failure removes it and becomes one clear error."""
        try:
            yield self.staging(name)
        except Exception as error:  # safetensors and torch.save do not raise OSError
            named = isinstance(error, UserError | RunError)
            failure = error if named else write_error(self.path if name == FINAL else self.path / name, error)
            with contextlib.suppress(OSError):
                self.discard_staging(name)
            raise failure from (error.__cause__ if named else error)

    def publish(self, name: str, facts: dict[str, Any]) -> None:
        """Give a staged checkpoint or export its name."""
        staged, final = self.staging(name), self.path / name
        files = {f"{name}/{file}": checksum for file, checksum in atomic.seal(staged, facts).items()}
        self.refuse_collisions([name, *files])
        all_ours = self.is_all_ours(name)
        if not all_ours:
            self.remove(name)
        ownership.enter(self.path, files=files)
        if not all_ours:
            _move_files(staged, final)
        elif final.exists():
            final.rename(self._open_scratch(f"_replaced-{name}"))
            staged.rename(final)
            disk.sync(self.path)
            self._close_scratch(f"_replaced-{name}")
        else:
            staged.rename(final)
            disk.sync(self.path)
        self._close_scratch(staged.name)

    def publish_final(self, facts: dict[str, Any]) -> None:
        """Put the staged final model in the place of an earlier one, beside all else that the folder holds."""
        staged, written = self.staging(FINAL), self.written()
        files = atomic.seal(staged, facts)
        theirs = [name for name in files if (self.path / name).is_file() and not self._removable(written, name)]
        # A file that is the same as ours, such as a tokenizer that the user has saved there, stays in its place.
        same = {name for name in theirs if filecmp.cmp(staged / name, self.path / name, shallow=False)}
        names = {*files, *collisions.weights_in(self.path)} - same
        if found := collisions.obstacles(written, self.inputs, sorted(names)):
            kept = self.set_final_aside()
            raise RunError(f"the model is saved in {kept}, since it would have overwritten {'; '.join(found)}.")
        for name in same:
            (staged / name).unlink()
            del files[name]
        self._remove_final_model(written)
        ownership.enter(self.path, files=files)
        _move_files(staged, self.path)
        self._close_scratch(staged.name)

    def set_final_aside(self) -> Path:
        """Keep a staged final model that cannot be published. It is the user's from then on."""
        return self.staging(FINAL).rename(self.path / f"{FINAL}-{uuid.uuid4().hex[:8]}")

    # Removing

    def remove(self, name: str) -> None:
        """Remove what the run wrote under this name. Others' files stay, and so does the folder that holds them."""
        path, ours = self.path / name, self._removable(self.written(), name)
        if ours and NUMBERED.fullmatch(name) and ours == files_under(self.path, name):
            # Renamed first, so that a kill cannot leave half of it under its name.
            path.rename(self._open_scratch(f"_removed-{name}"))
            self._close_scratch(f"_removed-{name}")
        else:
            self._unlink(ours)

    def start_over(self) -> None:
        """Remove all that a run wrote. The last checkpoint and run.json go last, so a kill leaves a run that opens."""
        self.refuse_to_remove_inputs()
        written = self.written()
        self._remove_final_model(written)
        numbered = [path for path in self.path.iterdir() if NUMBERED.fullmatch(path.name)]
        numbered.sort(key=lambda path: (atomic.read_manifest(path) or {}).get("sequence", 0))
        results = [name for name in written.checksums if is_result(name)]
        for name in (*(path.name for path in numbered), "profile", *results, *reversed(RECORDS)):
            self.remove(name)

    def _remove_final_model(self, written: Written) -> None:
        tops = {Path(name).parts[0] for name in written.checksums}
        tops = {top for top in tops if not (top in (*RECORDS, "profile") or is_result(top) or NUMBERED.fullmatch(top))}
        self._unlink([file for top in sorted(tops) for file in self._removable(written, top)])

    def _unlink(self, files: list[str]) -> None:
        if files:
            ownership.enter(self.path)  # an older release's files prove each other, so note them all first
        for name in sorted(files, key=lambda name: Path(name).name not in _LOADED_BY):
            (self.path / name).unlink()
            for folder in Path(name).parents[:-1]:
                with contextlib.suppress(OSError):  # it is not empty
                    (self.path / folder).rmdir()

    def _open_scratch(self, name: str) -> Path:
        """A name for work in progress, with nothing there yet."""
        if name in self.written().scratch:
            shutil.rmtree(self.path / name, ignore_errors=True)
        elif os.path.lexists(self.path / name):
            raise collisions.refusal([f"{self.path / name}, which hf-clm did not write"])
        ownership.enter(self.path, opened=name)
        return self.path / name

    def _close_scratch(self, name: str) -> None:
        shutil.rmtree(self.path / name, ignore_errors=True)
        if not os.path.lexists(self.path / name):
            ownership.enter(self.path, closed=name)


def _move_files(staged: Path, folder: Path) -> None:
    files = [path.relative_to(staged) for path in staged.rglob("*") if path.is_file()]
    for name in sorted(files, key=lambda name: (name.name in _LOADED_BY, -len(name.parts))):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).replace(folder / name)
    disk.sync(folder)
