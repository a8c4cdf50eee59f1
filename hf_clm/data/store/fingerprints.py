"""Knowing inputs by their content, without reading an unchanged file again at every start."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from hf_clm.data.reading.inputs import StoredInput
from hf_clm.system import disk

_FILE_DIGEST = re.compile("[0-9a-f]{32}")


def fingerprints_of(inputs: Sequence[StoredInput], memo_folder: Path, use_memo: bool) -> list[str]:
    """A memo in `memo_folder` maps each file's size and times to the digest of its content."""
    memo_name = disk.digest_of([str(Path.cwd()), inputs[0].label])
    memo = memo_folder / f"{memo_name}.json"
    remembered = _read_memo(memo) if use_memo else {}
    known = dict(remembered)
    fingerprints = [item.fingerprint(known) for item in inputs]
    if known != remembered:
        # A file's fingerprint is its format, a hyphen and its digest.
        digests_in_use = {fingerprint.partition("-")[2] for fingerprint in fingerprints}
        _write_memo(memo, {stamp: digest for stamp, digest in known.items() if digest in digests_in_use})
    return fingerprints


def _read_memo(memo: Path) -> dict[str, str]:
    """A damaged digest is that of no file, so at worst its file is tokenized again."""
    try:
        return {stamp: digest for stamp, digest in disk.read_json(memo).items() if _FILE_DIGEST.fullmatch(digest)}
    except (OSError, ValueError, AttributeError, TypeError):
        return {}


def _write_memo(memo: Path, digests: dict[str, str]) -> None:
    with contextlib.suppress(OSError):  # A read-only store still opens.
        memo.parent.mkdir(parents=True, exist_ok=True)
        disk.write_json(memo, digests, indent=None)
