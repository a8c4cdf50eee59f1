"""Which files a path, folder or glob stands for, in an order that is the same everywhere."""

import json
import re
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from hf_clm.config.sources import PYTHON_STDLIB
from hf_clm.data.reading.corpus_files import belongs_to_a_corpus
from hf_clm.data.reading.formats import format_by_name, format_of
from hf_clm.data.reading.generated import Generated
from hf_clm.data.reading.splits import SplitChoice, chosen_files, files_by_split
from hf_clm.errors import UserError
from hf_clm.system import urls
from hf_clm.system.urls import DataPath

NOT_DATA = re.compile(
    r"(readme|license|licence)(\.\w+)?|(config|dataset_infos?|dataset_dict|state)\.json|thumbs\.db|desktop\.ini|.*~",
    re.IGNORECASE,
)
_A_CORPUS = "a prepared corpus; name it alone to train on it"

# Given all that may be data in a folder, it returns the files of the kind that is looked for.
Pick: TypeAlias = Callable[[list[DataPath]], list[DataPath]]


@dataclass
class Selection:
    files: list[DataPath] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by path
    found_in_folders: set[DataPath] = field(default_factory=set)  # the files that the user did not name
    folders: dict[DataPath, list[DataPath]] = field(default_factory=dict)  # each folder, and the files taken from it
    generated: Generated = field(default_factory=Generated)
    doubt: str | None = None  # the error for a new run, where the user seems to mean other files than these

    def leave_out(self, path: DataPath, reason: str) -> None:
        self.left_out[str(path)] = reason

    def leave_out_others(self, files: list[DataPath], kept: list[DataPath], reason: str) -> None:
        for file in sorted(set(files) - set(kept)):
            self.leave_out(file, reason)


def files_of_rows(all_files: list[DataPath]) -> list[DataPath]:
    """Content decides only where no file's name does."""
    data_files = [file for file in all_files if format_by_name(file)]
    return data_files or [file for file in all_files if _has_known_content(file)]


def select(
    patterns: tuple[str, ...],
    preferred_splits: tuple[str, ...],
    choice: SplitChoice | None = None,
    pick: Pick = files_of_rows,
) -> Selection:
    """From a folder with splits it takes the user's `choice`, or else the first of `preferred_splits` that is there."""
    selection = Selection()
    for pattern in patterns:
        path = urls.data_path(pattern)
        files_before = len(selection.files)
        if pattern == PYTHON_STDLIB:
            selection.files += _standard_library_files()
        elif path.is_dir():
            _add_folder(selection, path, preferred_splits=preferred_splits, choice=choice, pick=pick)
        elif path.is_file():
            selection.files += _outside_corpora(selection, [path])
        elif path.exists():
            raise UserError(f"{path} is not a regular file, and data is read more than once. Save it to a file.")
        else:
            _add_glob(selection, path, preferred_splits=preferred_splits, choice=choice, pick=pick)
        if len(selection.files) == files_before:
            _refuse_a_corpus(pattern, selection)
    if not selection.files:
        raise UserError(
            f"{', '.join(patterns)} holds no data files. Name text, JSON, CSV, Parquet, Arrow or token files."
        )
    return selection


def _refuse_a_corpus(pattern: str, selection: Selection) -> None:
    corpora = [folder for folder, reason in selection.left_out.items() if reason == _A_CORPUS]
    if corpora:
        advice = " To read several as one, list them, or give a glob of their folders." if len(corpora) > 1 else ""
        raise UserError(f"{pattern} has only files of {corpora[-1]}, which is {_A_CORPUS}.{advice}")


def _standard_library_files() -> list[Path]:
    library = Path(sysconfig.get_path("stdlib"))
    return sorted(file for file in library.glob("*.py") if not file.name.startswith("_"))


def _add_glob(
    selection: Selection, pattern: DataPath, preferred_splits: tuple[str, ...], choice: SplitChoice | None, pick: Pick
) -> None:
    matches = urls.matches(pattern)
    is_recursive = "**" in str(pattern)  # Such a glob matches the files within a folder itself.
    for match in _outside_corpora(selection, matches):
        if selection.generated.has_match(pattern, match):
            selection.leave_out(match, "written by a run")
        elif match.is_dir() and not is_recursive:
            _add_folder(selection, match, preferred_splits=preferred_splits, choice=choice, pick=pick)
        elif NOT_DATA.fullmatch(match.name) and len(matches) > 1:
            selection.leave_out(match, "not data")
        elif not match.is_dir():
            selection.files.append(match)


def _add_folder(
    selection: Selection, folder: DataPath, preferred_splits: tuple[str, ...], choice: SplitChoice | None, pick: Pick
) -> None:
    all_files = _outside_corpora(selection, _walk(selection, folder, ancestors=set()))
    data_files = pick(all_files)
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


def _outside_corpora(selection: Selection, files: list[DataPath]) -> list[DataPath]:
    corpus_of = belongs_to_a_corpus(map(str, files), exists=lambda marker: urls.data_path(marker).is_file())
    for folder in corpus_of.values():
        selection.left_out[folder] = _A_CORPUS
    return [file for file in files if str(file) not in corpus_of]


def _best_split(folder: DataPath, present: list[str], preferred: tuple[str, ...]) -> str:
    for split in preferred:
        if split in present:
            return split
    raise UserError(
        f"the names in {folder} mark the splits {', '.join(present)}, and none is {preferred[0]}. "
        f"To read all the files, give the glob '{folder}/**'."
    )


def _walk(selection: Selection, folder: DataPath, ancestors: set[DataPath]) -> list[DataPath]:
    """The files below `folder` that may be data. A link back to one of its `ancestors` is not followed."""
    try:
        names = sorted(path.name for path in folder.iterdir())
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror}. Check its permissions.") from error
    if saved_files := _saved_dataset_files(folder):
        return saved_files
    ancestors = ancestors | {folder.resolve()}
    files = []
    for name in names:
        path = folder / name
        if _is_hidden(path):
            continue
        if selection.generated.has(path):
            selection.leave_out(path, "written by a run")
        elif path.is_dir():
            if path.resolve() not in ancestors:
                files += _walk(selection, path, ancestors)
        elif NOT_DATA.fullmatch(name) or _is_special_file(path):
            selection.leave_out(path, "not data")
        else:
            files.append(path)
    return files


def _is_hidden(path: DataPath) -> bool:
    """Folders such as __pycache__ and __MACOSX count as hidden too."""
    return path.name.startswith(".") or (path.name.startswith("__") and path.is_dir())


def _is_special_file(path: DataPath) -> bool:
    """A pipe, a socket or a device. A broken link is none, so that reading it reports the missing file."""
    return path.exists() and not path.is_file()


def _saved_dataset_files(folder: DataPath) -> list[DataPath]:
    """The files of a `save_to_disk` folder, without the caches that `map` leaves beside them."""
    try:
        state = json.loads((folder / "state.json").read_text(encoding="utf-8"))
        return [folder / Path(entry["filename"]).name for entry in state["_data_files"]]
    except urls.Refused:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _has_known_content(file: DataPath) -> bool:
    try:
        format_of(file)
    except urls.Refused:
        raise
    except UserError:
        return False
    return True
