"""Telling by a file's name whether it may hold tokens, and by its first bytes which format it has."""

import re
import unicodedata
from dataclasses import dataclass

import numpy as np

from hf_clm.data.reading.formats import format_of
from hf_clm.data.reading.opening import read_errors_named
from hf_clm.data.token_files import datatrove, llm_c, megatron, npy
from hf_clm.data.token_files.token_file import Head, TokenFile, read_few_bytes
from hf_clm.errors import UserError
from hf_clm.system.encoding import detect_encoding
from hf_clm.system.urls import DataPath, size_of

SUFFIXES = (".bin", ".npy", ".ds")
_INDEX_SUFFIXES = {".bin": ".idx", ".ds": ".ds.index"}
_DATATROVES_OTHER_FILES = (".ds.index", ".ds.metadata", ".ds.loss")
_HEAD_BYTES = 1024
# gzip, zstd, bz2, xz, zip (as torch.save and numpy.savez write) and Parquet.
_CONTAINER = re.compile(
    rb"\x1f\x8b\x08[\x00-\x1f]|\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18|BZh[1-9]1AY&SY|\xfd7zXZ\x00|PK\x03\x04|PAR1"
)
_LITGPT_MAGIC = b"LITPKDS"
_CONTROLS_IN_TEXT = "\t\n\r\f\x1b"
_MOST_ODD_SHARE_OF_TEXT = 0.1


def data_file_of(path: DataPath) -> DataPath | None:
    """The file of ids that this one is or belongs to, as far as its name tells."""
    if path.suffix.lower() in SUFFIXES:
        return path
    if path.suffix == ".idx":
        return path.with_suffix(".bin")
    if path.name.endswith(_DATATROVES_OTHER_FILES):
        return path.with_name(path.stem)
    return None


def head_of(path: DataPath, length: int = _HEAD_BYTES) -> Head:
    with read_errors_named(path):
        size = size_of(path)
    return Head(path, size, read_few_bytes(path, 0, min(size, length)))


@dataclass(frozen=True)
class Candidate:
    """A file with the name of a token file, and the index that lies beside it."""

    data: Head
    index: Head | None

    @classmethod
    def at(cls, path: DataPath) -> "Candidate":
        index = path.with_suffix(_INDEX_SUFFIXES[path.suffix]) if path.suffix in _INDEX_SUFFIXES else None
        return cls(head_of(path), head_of(index, megatron.HEADER_BYTES) if index and index.is_file() else None)

    @property
    def is_surely_tokens(self) -> bool:
        """An array of NumPy's may hold anything, but these formats are for nothing else."""
        if self.index and (self.data.path.suffix == ".ds" or self.index.content.startswith(megatron.MAGIC)):
            return True
        return self.data.content.startswith(llm_c.MAGICS)

    def holds_rows(self, token_dtype: str | None) -> bool:
        """Whether it is text, JSON or Parquet in spite of its name."""
        content = self.data.content
        if self.is_surely_tokens or content.startswith(npy.MAGIC):
            return False
        if not _CONTAINER.match(content) and not _looks_like_text(content):
            return False
        try:
            row_format = format_of(self.data.path)
        except UserError:
            return False
        if row_format != "text" or token_dtype is None or _CONTAINER.match(content):
            return True
        # The ids of a small vocabulary can be the very bytes of a text, so here the setting decides.
        encoding = detect_encoding(content)
        return token_dtype != "uint8" and (encoding.name == "utf-8" or encoding.mark_length > 0)

    def open(self, token_dtype: str | None) -> TokenFile:
        if self.index and self.data.path.suffix == ".ds":
            mask = self.data.path.with_suffix(".ds.loss")
            return datatrove.open_pair(self.data, self.index, mask=head_of(mask, 0) if mask.is_file() else None)
        if self.index and self.index.content.startswith(megatron.MAGIC):
            return megatron.open_pair(self.data, self.index)
        if self.data.content.startswith(npy.MAGIC):
            return npy.open_file(self.data)
        if self.data.content.startswith(llm_c.MAGICS):
            return llm_c.open_file(self.data)
        if self.index:
            return megatron.open_pair(self.data, self.index)  # It says what is wrong with the index.
        return _open_without_header(self.data, token_dtype)


def _open_without_header(head: Head, token_dtype: str | None) -> TokenFile:
    path = head.path
    if _CONTAINER.match(head.content):
        raise UserError(f"{path} is compressed or an archive, and ids are read in place. Unpack it, or leave it out.")
    if head.content.startswith(_LITGPT_MAGIC):
        raise UserError(f"{path} is in LitGPT's packed format, which is not read. Save its ids as .npy.")
    if path.suffix == ".ds" and path.with_suffix(".ds.loss").is_file():
        raise UserError(f"{path} has a mask, but no index. Put {path.name}.index beside it.")
    if token_dtype is None and head.size:
        lost_index = ""
        if path.suffix in _INDEX_SUFFIXES:
            lost_index = f" If it has an index, put {path.stem}{_INDEX_SUFFIXES[path.suffix]} beside it."
        raise UserError(
            f"{path} does not state the type of its ids. Set token_dtype to the one that it was written with: "
            f"nanoGPT's is uint16, and a vocabulary above 65,536 needs uint32.{lost_index}"
        )
    dtype = np.dtype(token_dtype or "uint8").newbyteorder("<")
    if head.size % dtype.itemsize:
        raise UserError(
            f"{path} has {head.size:,} bytes, which is no multiple of the {dtype.itemsize} of token_dtype "
            f"{token_dtype}. Correct token_dtype, or if the file is cut off, copy it again."
        )
    return TokenFile(path, "no header", dtype=dtype, tokens=head.size // dtype.itemsize, states_dtype=False)


def _looks_like_text(content: bytes) -> bool:
    """Small ids of two bytes pass for UTF-16, but they give control characters that no text has."""
    encoding = detect_encoding(content)
    text = content[encoding.mark_length :].decode(encoding.name, errors="replace")[:-1]  # The last may be cut in two.
    if "\0" in text:
        return False
    odd = sum(
        character == "\ufffd" or (unicodedata.category(character) == "Cc" and character not in _CONTROLS_IN_TEXT)
        for character in text
    )
    if encoding.name != "utf-8" and not encoding.mark_length:
        return odd == 0
    return odd <= _MOST_ODD_SHARE_OF_TEXT * len(text)
