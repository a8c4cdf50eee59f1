"""The manifest that proves a checkpoint or export whole. RunFolder gives such a folder its name only then."""

from pathlib import Path
from typing import Any

from hf_clm import __version__
from hf_clm.errors import UserError
from hf_clm.system import disk
from hf_clm.system.ownership import MANIFEST

FORMAT_VERSION = 1
_UNCHECKED = (MANIFEST, "README.md")  # the model card gets its scores later, and is the user's to edit


def seal(folder: Path, facts: dict[str, Any]) -> dict[str, str]:
    """Write a staged folder's manifest, and flush it all. Returns the checksum of every file in it."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    checksums = {path.relative_to(folder).as_posix(): disk.file_digest(path) for path in paths}
    files = {
        name: {"bytes": (folder / name).stat().st_size, "xxh3": checksum}
        for name, checksum in checksums.items()
        if Path(name).name not in _UNCHECKED
    }
    manifest = {"format_version": FORMAT_VERSION, "hf_clm_version": __version__, **facts, "files": files}
    disk.write_json(folder / MANIFEST, manifest)
    # safetensors makes files that their owner alone can read. The manifest has the mode that the umask gives.
    usual_mode = (folder / MANIFEST).stat().st_mode
    with disk.where_supported():
        for path in paths:
            path.chmod(usual_mode)
    sync_all(folder)
    disk.sync(folder)
    return {**checksums, MANIFEST: disk.file_digest(folder / MANIFEST)}


def sync_all(folder: Path) -> None:
    for path in folder.rglob("*"):
        if not path.name.startswith("_"):
            disk.sync(path)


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
