"""Which files a path, folder or glob stands for, in an order that is the same everywhere."""

import glob
import json
import os
import re
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from hf_clm.config.sources import PYTHON_STDLIB
from hf_clm.data.reading.formats import format_by_name, format_of
from hf_clm.data.reading.generated import is_generated, is_generated_match
from hf_clm.data.reading.splits import SplitChoice, chosen_files, files_by_split
from hf_clm.errors import UserError

_NOT_DATA = re.compile(
    r"(readme|license|licence)(\.\w+)?|(config|dataset_infos?|dataset_dict|state)\.json|thumbs\.db|desktop\.ini|.*~",
    re.IGNORECASE,
)


@dataclass
class Selection:
    files: list[Path] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by path
    found_in_folders: set[Path] = field(default_factory=set)  # the files that the user did not name
    folders: dict[Path, list[Path]] = field(default_factory=dict)  # each folder, and the files taken from it

    def leave_out(self, path: Path, reason: str) -> None:
        self.left_out[str(path)] = reason

    def leave_out_others(self, files: list[Path], kept: list[Path], reason: str) -> None:
        for file in sorted(set(files) - set(kept)):
            self.leave_out(file, reason)


def select(
    patterns: tuple[str, ...], preferred_splits: tuple[str, ...], choice: SplitChoice | None = None
) -> Selection:
    """From a folder with splits it takes the user's `choice`, or else the first of `preferred_splits` that is there."""
    selection = Selection()
    for pattern in patterns:
        path = Path(pattern).expanduser()
        if pattern == PYTHON_STDLIB:
            selection.files += _standard_library_files()
        elif path.is_dir():
            _add_folder(selection, path, preferred_splits=preferred_splits, choice=choice)
        elif path.is_file():
            selection.files.append(path)
        elif path.exists():
            raise UserError(f"{path} is not a regular file, and data is read more than once. Save it to a file.")
        else:
            _add_glob(selection, path, preferred_splits=preferred_splits, choice=choice)
    if not selection.files:
        raise UserError(f"{', '.join(patterns)} holds no data files. Name text, JSON, CSV, Parquet or Arrow files.")
    return selection


def _standard_library_files() -> list[Path]:
    library = Path(sysconfig.get_path("stdlib"))
    return sorted(file for file in library.glob("*.py") if not file.name.startswith("_"))


def _add_glob(
    selection: Selection, pattern: Path, preferred_splits: tuple[str, ...], choice: SplitChoice | None
) -> None:
    matches = [Path(match) for match in sorted(glob.glob(str(pattern), recursive=True))]
    is_recursive = "**" in str(pattern)  # Such a glob matches the files within a folder itself.
    for match in matches:
        if is_generated_match(pattern, match):
            selection.leave_out(match, "written by a run")
        elif match.is_dir() and not is_recursive:
            _add_folder(selection, match, preferred_splits=preferred_splits, choice=choice)
        elif _NOT_DATA.fullmatch(match.name) and len(matches) > 1:
            selection.leave_out(match, "not data")
        elif not match.is_dir():
            selection.files.append(match)


def _add_folder(
    selection: Selection, folder: Path, preferred_splits: tuple[str, ...], choice: SplitChoice | None
) -> None:
    all_files = _walk(selection, folder, ancestors=set())
    data_files = [file for file in all_files if format_by_name(file)]
    if not data_files:
        data_files = [file for file in all_files if _has_known_content(file)]
    selection.leave_out_others(all_files, kept=data_files, reason="not a known format")

    if choice and choice.value:
        taken = chosen_files(folder, data_files, choice)
        selection.leave_out_others(data_files, kept=taken, reason=f"not the {choice.value} split")
    elif by_split := files_by_split(folder, data_files):
        split = _best_split(folder, present=list(by_split), preferred=preferred_splits)
        taken = by_split[split]
        selection.leave_out_others(data_files, kept=taken, reason=f"not the {split} split")
    else:
        taken = data_files

    selection.files += taken
    selection.found_in_folders.update(taken)
    selection.folders[folder] = taken


def _best_split(folder: Path, present: list[str], preferred: tuple[str, ...]) -> str:
    for split in preferred:
        if split in present:
            return split
    raise UserError(
        f"the names in {folder} mark the splits {', '.join(present)}, and none is {preferred[0]}. "
        f"To read all the files, give the glob '{folder}/**'."
    )


def _walk(selection: Selection, folder: Path, ancestors: set[Path]) -> list[Path]:
    """The files below `folder` that may be data. A link back to one of its `ancestors` is not followed."""
    if saved_files := _saved_dataset_files(folder):
        return saved_files
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror}. Check its permissions.") from error
    ancestors = ancestors | {folder.resolve()}
    files = []
    for name in names:
        path = folder / name
        if _is_hidden(path):
            continue
        if is_generated(path):
            selection.leave_out(path, "written by a run")
        elif path.is_dir():
            if path.resolve() not in ancestors:
                files += _walk(selection, path, ancestors)
        elif _NOT_DATA.fullmatch(name) or _is_special_file(path):
            selection.leave_out(path, "not data")
        else:
            files.append(path)
    return files


def _is_hidden(path: Path) -> bool:
    """Folders such as __pycache__ and __MACOSX count as hidden too."""
    return path.name.startswith(".") or (path.name.startswith("__") and path.is_dir())


def _is_special_file(path: Path) -> bool:
    """A pipe, a socket or a device. A broken link is none, so that reading it reports the missing file."""
    return path.exists() and not path.is_file()


def _saved_dataset_files(folder: Path) -> list[Path]:
    """The files of a `save_to_disk` folder, without the caches that `map` leaves beside them."""
    try:
        state = json.loads((folder / "state.json").read_text(encoding="utf-8"))
        return [folder / Path(entry["filename"]).name for entry in state["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _has_known_content(file: Path) -> bool:
    try:
        format_of(file)
    except UserError:
        return False
    return True
