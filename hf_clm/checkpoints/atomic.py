"""Folders that get their final name only when whole, with a manifest that proves it later."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .. import __version__, disk
from ..errors import RunError, UserError, first_line

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_UNCHECKED = (MANIFEST, "README.md")  # the model card gets its scores later, and is the user's to edit


def staging(final: Path) -> Path:
    """The leading underscore keeps it out of Trainer's search for checkpoints and out of uploads."""
    return final.with_name(f"_partial-{final.name}")


@contextmanager
def writing(final: Path) -> Iterator[Path]:
    """Yields the staging folder. A failure removes it and becomes one clear error."""
    try:
        staging(final).mkdir(parents=True, exist_ok=True)
        yield staging(final)
    except Exception as error:  # safetensors and torch.save do not raise OSError
        free = shutil.disk_usage(final.parent).free if final.parent.is_dir() else 0
        shutil.rmtree(staging(final), ignore_errors=True)
        raise RunError(
            f"cannot write {final}: {first_line(error)}. The disk has {free / 2**20:,.0f} MiB free; if it is full, "
            "make "
            "space. Earlier checkpoints are whole, and the same command continues from them."
        ) from error


def seal(folder: Path, facts: dict[str, Any]) -> None:
    files = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        if path.name not in _UNCHECKED:
            files[path.relative_to(folder).as_posix()] = {"bytes": path.stat().st_size, "xxh3": disk.file_digest(path)}
    sync_all(folder)
    manifest = {"format_version": FORMAT_VERSION, "hf_clm_version": __version__, **facts, "files": files}
    disk.write_json(folder / MANIFEST, manifest)
    disk.sync(folder)


def sync_all(folder: Path) -> None:
    for path in folder.rglob("*"):
        if not path.name.startswith("_"):
            disk.sync(path)


def publish(final: Path, facts: dict[str, Any]) -> None:
    seal(staging(final), facts)
    replaced = final.with_name(f"_replaced-{final.name}")
    if final.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        final.rename(replaced)
    staging(final).rename(final)
    disk.sync(final.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def publish_into(folder: Path, name: str, facts: dict[str, Any]) -> None:
    """Move a staged model's files into a folder that holds other things. Without config.json it does not load yet."""
    staged = staging(folder / name)
    seal(staged, facts)
    (folder / "config.json").unlink(missing_ok=True)
    for old in folder.glob("model*.safetensors*"):
        old.unlink()
    for path in sorted(staged.iterdir(), key=lambda path: path.name == "config.json"):
        if path.is_dir():
            shutil.rmtree(folder / path.name, ignore_errors=True)
        path.replace(folder / path.name)
    staged.rmdir()
    disk.sync(folder)


def remove(folder: Path) -> None:
    """Renamed first, so that a kill cannot leave half of it under its name."""
    shutil.rmtree(folder.rename(folder.with_name(f"_removed-{folder.name}")))


def restore_replaced(run: Path) -> None:
    """A kill may come between moving a folder aside and putting its successor in place."""
    for replaced in run.glob("_replaced-*"):
        if not (final := run / replaced.name.removeprefix("_replaced-")).exists():
            replaced.rename(final)


def clear_leftovers(run: Path) -> None:
    restore_replaced(run)
    for pattern in ("_partial-*", "_removed-*", "_replaced-*"):
        for folder in run.glob(pattern):
            shutil.rmtree(folder, ignore_errors=True)
    for file in run.glob("_*.partial"):
        file.unlink()


def read_manifest(folder: Path) -> dict[str, Any] | None:
    try:
        manifest = disk.read_json(folder / MANIFEST)
        version, _ = manifest["format_version"], manifest["files"].items()
        if version > FORMAT_VERSION:
            raise UserError(f"{folder} was written by a newer hf-clm (format {version}). Upgrade hf-clm.")
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return manifest


def damage(folder: Path) -> str | None:
    """What is wrong with a published folder, if anything."""
    manifest = read_manifest(folder)
    if manifest is None:
        return f"its {MANIFEST} is missing or unreadable"
    for name, wanted in manifest["files"].items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if (folder / name).stat().st_size != wanted.get("bytes"):
            return f"{name} has the wrong size"
    altered = (
        name for name, wanted in manifest["files"].items() if disk.file_digest(folder / name) != wanted.get("xxh3")
    )
    return next((f"{name} has been altered" for name in altered), None)
