"""A folder with both rows and token files is read as rows. Here we judge whether the user can have meant that."""

from collections.abc import Sequence

from hf_clm.data.reading.formats import format_by_name
from hf_clm.data.token_files.formats import Candidate
from hf_clm.errors import UserError
from hf_clm.system.urls import DataPath, size_of

_NANOGPTS_NAMES = ("train.bin", "val.bin")
_MOST_FILES_EXAMINED = 8
_TIMES_LARGER = 20  # Tokens never take this many times the bytes of their text.


def likely_data(left_out: Sequence[DataPath], rows: Sequence[DataPath], token_dtype: str | None) -> DataPath | None:
    """One of the token files that are left out, if the rows seem to be only the script or the notes beside them."""
    try:
        candidates = [Candidate.at(path) for path in left_out[:_MOST_FILES_EXAMINED]]
    except UserError:  # A file that cannot be read is no reason to refuse the rows.
        return None
    has_rows_by_name = any(format_by_name(path) for path in rows)
    for candidate in candidates:
        path = candidate.data.path
        if candidate.is_surely_tokens:
            if not has_rows_by_name or _dwarf(left_out, rows):
                return path
        elif path.name in _NANOGPTS_NAMES:
            if token_dtype or not has_rows_by_name or _dwarf(left_out, rows):
                return path
        elif not has_rows_by_name and _may_hold_ids(candidate) and _dwarf(left_out, rows):
            return path
    return None


def advice(tokens: DataPath, rows: DataPath) -> str:
    return (
        f"{tokens} seems to hold tokens, but {rows} in the same folder is read as rows. Name the files that you mean, "
        f"such as '{pattern_for(tokens)}' or '{pattern_for(rows)}'."
    )


def pattern_for(path: DataPath) -> DataPath:
    """The files of its kind. A glob knows no splits, so it must not take those of validation along for training."""
    if path.name in _NANOGPTS_NAMES or not path.suffix:
        return path
    return path.with_name(f"*train*{path.suffix}" if "train" in path.stem else f"*{path.suffix}")


def _dwarf(token_files: Sequence[DataPath], rows: Sequence[DataPath]) -> bool:
    return _size(token_files) > _TIMES_LARGER * _size(rows)


def _size(paths: Sequence[DataPath]) -> int:
    return sum(size_of(path) for path in paths if path.is_file())


def _may_hold_ids(candidate: Candidate) -> bool:
    """A model's weights and an array of floats do not."""
    try:
        candidate.open("uint8")
    except UserError:
        return False
    return True
