"""Which files a path, folder or glob stands for, in an order that is the same everywhere."""

import glob
import json
import os
import re
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from hf_clm.config.sources import PYTHON_STDLIB
from hf_clm.data.reading import splits as split_names
from hf_clm.data.reading.formats import format_of, named_format
from hf_clm.data.reading.generated import is_generated, is_generated_match
from hf_clm.errors import UserError

# The words and separators by which `datasets` infers splits.
_SPLITS = {"train": "train|training", "validation": "validation|valid|dev|val", "test": "test|testing|eval|evaluation"}
_MARKS = {split: re.compile(rf"(^|[-._ 0-9])({words})([-._ 0-9]|$)") for split, words in _SPLITS.items()}
_NOT_DATA = re.compile(
    r"(readme|license|licence)(\.\w+)?|(config|dataset_infos?|dataset_dict|state)\.json|thumbs\.db|desktop\.ini|.*~",
    re.IGNORECASE,
)


@dataclass
class Selection:
    files: list[Path] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # path → why
    in_folder: set[Path] = field(default_factory=set)  # found by us, not named by the user
    folders: dict[Path, list[Path]] = field(default_factory=dict)  # each folder, and the files taken from it


def select(patterns: tuple[str, ...], splits: tuple[str, ...], choice: split_names.Choice | None = None) -> Selection:
    """`splits` are those to take from a folder that has several, best first, unless the user made a `choice`."""
    selection = Selection()
    for pattern in patterns:
        path = Path(pattern).expanduser()
        if pattern == PYTHON_STDLIB:
            library = Path(sysconfig.get_path("stdlib"))
            selection.files += sorted(file for file in library.glob("*.py") if not file.name.startswith("_"))
        elif path.is_dir():
            _folder(path, splits, choice, selection)
        elif path.is_file():
            selection.files.append(path)
        elif path.exists():
            raise UserError(f"{path} is not a regular file, and data is read more than once. Save it to a file.")
        else:
            matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]
            for match in matches:
                if is_generated_match(path, match):
                    selection.left_out[str(match)] = "written by a run"
                elif match.is_dir() and "**" not in pattern:
                    _folder(match, splits, choice, selection)
                elif _NOT_DATA.fullmatch(match.name) and len(matches) > 1:
                    selection.left_out[str(match)] = "not data"
                elif not match.is_dir():
                    selection.files.append(match)
    if not selection.files:
        raise UserError(f"{', '.join(patterns)} holds no data files. Name text, JSON, CSV, Parquet or Arrow files.")
    return selection


def _folder(folder: Path, splits: tuple[str, ...], choice: split_names.Choice | None, selection: Selection) -> None:
    files = _walk(folder, selection, set())
    known = [file for file in files if named_format(file)] or [file for file in files if _is_readable(file)]
    selection.left_out |= dict.fromkeys(map(str, sorted(set(files) - set(known))), "not a known format")
    groups = _by_split(folder, known)
    if choice and choice.value:
        splits, groups = (choice.value,), {choice.value: split_names.chosen_files(folder, known, choice, groups)}
    if groups:
        split = next((split for split in splits if split in groups), None)
        if split is None:
            raise UserError(
                f"the names in {folder} mark the splits {', '.join(groups)}, and none is {splits[0]}. "
                f"To read all the files, give the glob '{folder}/**'."
            )
        selection.left_out |= dict.fromkeys(map(str, sorted(set(known) - set(groups[split]))), f"not the {split} split")
        known = groups[split]
    selection.files += known
    selection.in_folder.update(known)
    selection.folders[folder] = known


def _walk(folder: Path, selection: Selection, parents: set[Path]) -> list[Path]:
    if saved := _saved_dataset(folder):
        return saved
    files, parents = [], parents | {folder.resolve()}
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror}. Check its permissions.") from error
    for path in (folder / name for name in names):
        if path.name.startswith(".") or (path.name.startswith("__") and path.is_dir()):
            continue
        if is_generated(path):
            selection.left_out[str(path)] = "written by a run"
        elif path.is_dir():
            files += [] if path.resolve() in parents else _walk(path, selection, parents)
        elif _NOT_DATA.fullmatch(path.name) or (path.exists() and not path.is_file()):
            selection.left_out[str(path)] = "not data"
        else:
            files.append(path)
    return files


def _saved_dataset(folder: Path) -> list[Path]:
    """The files of a `save_to_disk` folder, without the caches that `map` leaves beside them."""
    try:
        state = json.loads((folder / "state.json").read_text(encoding="utf-8"))
        return [folder / Path(entry["filename"]).name for entry in state["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _is_readable(file: Path) -> bool:
    try:
        return bool(format_of(file))
    except UserError:
        return False


def _by_split(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Folder names decide, and file names only where no folder's does."""
    for names in (lambda file: file.relative_to(folder).parts[:-1], lambda file: [file.name]):
        groups = {
            split: [file for file in files if any(map(mark.search, names(file)))] for split, mark in _MARKS.items()
        }
        if any(groups.values()):
            return {split: group for split, group in groups.items() if group}
    return {}
