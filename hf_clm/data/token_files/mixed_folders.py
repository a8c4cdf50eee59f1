"""A folder with both rows and token files is read as rows. Here we judge whether the user can have meant that."""

from collections.abc import Sequence

from hf_clm.data.reading.formats import format_by_name
from hf_clm.data.token_files.formats import Candidate
from hf_clm.errors import UserError
from hf_clm.system.urls import DataPath, size_of

_NANOGPTS_NAMES = ("train.bin", "val.bin")
_MOST_FILES_EXAMINED = 8
_TIMES_LARGER = 20  # Tokens never take this many times the bytes of their text.


def doubt(left_out: Sequence[DataPath], rows: Sequence[DataPath], token_dtype: str | None) -> str | None:
    """The error for a new run, if the rows seem to be only the script or the notes beside the token files."""
    try:
        candidates = [Candidate.at(path) for path in left_out[:_MOST_FILES_EXAMINED]]
    except UserError:  # A file that cannot be read is no reason to refuse the rows.
        return None
    if not candidates or not rows:
        return None
    rows_lack_names = not any(format_by_name(path) for path in rows)
    rows_are_tiny = _size(left_out) > _TIMES_LARGER * _size(rows)
    for candidate in candidates:
        path = candidate.data.path
        needs_dtype = not candidate.is_surely_tokens and path.name in _NANOGPTS_NAMES
        if candidate.is_surely_tokens:
            is_meant = rows_lack_names or rows_are_tiny
        elif path.name in _NANOGPTS_NAMES:
            is_meant = rows_lack_names or rows_are_tiny or token_dtype is not None
        else:
            is_meant = rows_lack_names and rows_are_tiny and _may_hold_ids(candidate)
        if is_meant:
            dtype_advice = ", with token_dtype (nanoGPT's is uint16)" if needs_dtype and not token_dtype else ""
            return (
                f"{path} seems to hold tokens, but {rows[0]} in the same folder is read as rows. "
                f"For the tokens give '{pattern_for(path)}'{dtype_advice}. For the rows give '{pattern_for(rows[0])}'."
            )
    return None


def pattern_for(path: DataPath) -> DataPath:
    """The files of its kind. A glob knows no splits, so it must not take those of validation along for training."""
    if path.name in _NANOGPTS_NAMES or not path.suffix:
        return path
    return path.with_name(f"*train*{path.suffix}" if "train" in path.stem else f"*{path.suffix}")


def _size(paths: Sequence[DataPath]) -> int:
    return sum(size_of(path) for path in paths if path.is_file())


def _may_hold_ids(candidate: Candidate) -> bool:
    """A model's weights and an array of floats do not."""
    try:
        candidate.open("uint8")
    except UserError:
        return False
    return True
