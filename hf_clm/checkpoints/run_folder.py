"""The run folder: who holds it, what it records, and what in it is ours to remove."""

import contextlib
import errno
import fcntl
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import console, disk
from ..errors import UserError
from . import atomic

FORMAT_VERSION = 1
_LOCK = "_lock"
_RECORDS = ("run.json", "passes.json", "args.json", "ledger.json", "metrics.jsonl", "samples.jsonl", "report.html")
_RESULTS = ("all_results.json", "train_results.json", "eval_results.json", "trainer_state.json")
_NUMBERED = re.compile(r"(checkpoint|epoch)-\d+")
_MODEL_FILES = (
    "config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "adapter_config.json",
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self, name: str = "run.json") -> dict[str, Any]:
        try:
            record = disk.read_json(self.path / name)
            version = record["format_version"]
        except (OSError, ValueError, KeyError, TypeError):
            return {}
        if version > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer hf-clm (format {version}). Upgrade hf-clm.")
        return record

    def update(self, name: str = "run.json", /, **changes: Any) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        disk.write_json(self.path / name, {**self.read(name), "format_version": FORMAT_VERSION, **changes})

    def models(self) -> list[Path]:
        """The checkpoints, exports and final model that it holds."""
        entries = sorted(self.path.iterdir()) if self.path.is_dir() else []
        return [path for path in entries if _NUMBERED.fullmatch(path.name) or path.name in _MODEL_FILES]

    def has_final_model(self) -> bool:
        manifest = atomic.read_manifest(self.path)
        return manifest is not None and all(
            (self.path / name).exists() for name in manifest["files"] if "/" not in name
        )

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """The lock ends with the process, however that ends."""
        created = [path for path in (self.path, *self.path.parents) if not path.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = open(self.path / _LOCK, "a")  # noqa: SIM115
        except OSError as error:
            raise UserError(
                f"cannot write to the run folder {self.path}: {error.strerror}. Choose another output_dir."
            ) from error
        with file:
            self._lock(file)
            try:
                yield
            finally:
                if not self.read():  # nothing was run, so leave nothing behind
                    with contextlib.suppress(OSError):
                        (self.path / _LOCK).unlink()
                        for path in created:
                            path.rmdir()

    def _lock(self, file: Any) -> None:
        deadline = time.monotonic() + 3  # the ranks of a run that was just killed take a moment to go
        while True:
            try:
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    return console.warn(f"{self.path} cannot be locked here. Take care that no other run uses it.")
                if time.monotonic() > deadline:
                    raise UserError(
                        f"{self.path} is in use by another run that is still running. "
                        "Stop that one, or choose another run_name."
                    ) from None
                time.sleep(0.1)

    def start_over(self) -> None:
        """Remove what a run wrote, and nothing else."""
        manifest = atomic.read_manifest(self.path) or {"files": {}}
        for path in self.models():
            if path.is_dir() and (
                self.read() or (path / atomic.MANIFEST).exists() or (path / "trainer_state.json").exists()
            ):
                atomic.remove(path)
        tops = {Path(name).parts[0] for name in manifest["files"] if not Path(name).is_absolute()} - {".."}
        for name in (
            *tops,
            *(["README.md", atomic.MANIFEST] if tops else []),
            "profile",
            *_RESULTS,
            *reversed(_RECORDS),
        ):
            path = self.path / name
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def check_space(self, needed_at_once: float, needed_in_all: float) -> None:
        free = shutil.disk_usage(self.path).free
        if free < needed_at_once:
            raise UserError(
                f"the disk of {self.path} has {console.size(free)} free, and a checkpoint with the final model needs "
                f"{console.size(needed_at_once)}. Make space, or choose another output_dir."
            )
        if free < needed_in_all:
            console.warn(
                f"the disk has {console.size(free)} free, and the run will write up to {console.size(needed_in_all)}. "
                "See export_epochs and save_total_limit."
            )
