"""The error for a file of a prepared corpus that is not what was written."""

from hf_clm.errors import UserError

_FIX = "Copy it again from where the corpus came, or prepare the corpus again."


class DamagedCorpus(UserError):
    pass


def damaged(file: str, how: str) -> DamagedCorpus:
    return DamagedCorpus(f"{file}, a file of a prepared corpus, is damaged: {how}. {_FIX}")


def missing(file: str, others: int = 0) -> DamagedCorpus:
    more = f", and so are {others:,} more" if others else ""
    return DamagedCorpus(f"{file}, a file of a prepared corpus, is missing{more}. {_FIX}")
