"""Telling a prepared corpus's files from rows, by their names alone."""

import re
from collections.abc import Callable, Iterable

MANIFEST = "hf-clm-corpus.json"  # It is written last.
PLAN = "hf-clm-plan.json"  # It is written first.
MARKERS = (MANIFEST, PLAN)
LEDGER = "ledger.json"
TOKENIZER = "tokenizer"
UNITS = "units"
SOURCES = "sources"
PARTIAL = "_partial"

_OWN_FILE = re.compile(
    "(?P<folder>.*/|)"
    f"({re.escape(MANIFEST)}|{re.escape(PLAN)}|{re.escape(LEDGER)}"
    f"|{TOKENIZER}/(additional_chat_templates/)?[^/]+|{UNITS}/[0-9]+/[^/]+|{SOURCES}/[^/]+/[^/]+"
    f"|{PARTIAL}/[^/]+|_progress/[^/]+)"
)


def belongs_to_a_corpus(files: Iterable[str], exists: Callable[[str], bool]) -> dict[str, str]:
    """The folder of the corpus, for each of these paths or URLs that is a file of one. Users' files there are not."""
    is_corpus: dict[str, bool] = {}
    found = {}
    for file in files:
        match = _OWN_FILE.fullmatch(file.replace("\\", "/"))
        if match is None:
            continue
        folder = match["folder"]
        if folder not in is_corpus:
            is_corpus[folder] = any(exists(folder + marker) for marker in MARKERS)
        if is_corpus[folder]:
            found[file] = folder.removesuffix("/") or "."
    return found
