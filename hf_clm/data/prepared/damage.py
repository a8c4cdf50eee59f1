"""The errors for a file of a prepared corpus that is not what was written."""

import contextlib
from collections.abc import Iterator

from hf_clm.errors import RunError, UserError

_FIX = "Copy it again from where the corpus came, or remove it and run hf-clm prepare again."


class DamagedCorpus(UserError):
    pass


def damaged(file: str, how: str) -> DamagedCorpus:
    return DamagedCorpus(f"the prepared corpus's {file} is damaged: {how}. {_FIX}")


def missing(file: str, others: int = 0) -> DamagedCorpus:
    more = f", with {others:,} more" if others else ""
    return DamagedCorpus(
        f"the prepared corpus's {file} is missing{more}. Copy the whole folder again, or run hf-clm prepare again."
    )


@contextlib.contextmanager
def reading(file: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(file, error) from error


def unreadable(file: str, error: OSError) -> UserError:
    if isinstance(error, FileNotFoundError):
        return missing(file)
    return UserError(f"cannot read the prepared corpus's {file}: {error.strerror or error}.")


def during_run(error: UserError) -> RunError:
    return RunError(f"{error} The same command then continues the run.")
