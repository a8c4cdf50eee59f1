"""llm.c's .bin, which modded-nanogpt reads too: 256 int32 that begin with a magic, a version and a count, then ids."""

import struct

import numpy as np

from hf_clm.data.token_files.token_file import Head, TokenFile, check_size
from hf_clm.errors import UserError

_HEADER_BYTES = 1024
_GPT_2 = struct.pack("<i", 20240520)
_LLAMA_3 = struct.pack("<i", 20240801)
_QUESTIONS = struct.pack("<i", 20240522)
MAGICS = (_GPT_2, _LLAMA_3, _QUESTIONS)
_VERSION_AND_DTYPE = {_GPT_2: (1, "<u2"), _LLAMA_3: (7, "<u4")}
LLAMA_3_FORMAT = "llm.c for Llama 3"


def open_file(head: Head) -> TokenFile:
    path = head.path
    if head.content.startswith(_QUESTIONS):
        raise UserError(f"{path} holds llm.c's multiple-choice questions, and not text to train on. Leave it out.")
    if head.size < _HEADER_BYTES:
        raise UserError(f"{path} is cut off within its header. Copy it again.")
    magic, version, tokens = struct.unpack_from("<4siI", head.content)
    known_version, dtype_code = _VERSION_AND_DTYPE[magic]
    dtype = np.dtype(dtype_code)
    if version != known_version:
        raise UserError(
            f"{path} has version {version} of llm.c's header, and only {known_version} is known. Convert it."
        )
    check_size(head, _HEADER_BYTES + tokens * dtype.itemsize, f"its header states {tokens:,} ids of {dtype.name}")
    name = LLAMA_3_FORMAT if magic == _LLAMA_3 else "llm.c"
    return TokenFile(path, name, dtype=dtype, tokens=tokens, offset=_HEADER_BYTES, marks_starts=True)
