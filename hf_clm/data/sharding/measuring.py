"""How much work an input is, as far as its size or its first megabyte tells.

These are estimates. They decide how evenly the workers are loaded, and never which rows are read.
"""

import zlib
from pathlib import PurePath
from typing import NamedTuple

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from hf_clm.data.reading.compression import COMPRESSED_SUFFIXES, codec_of, is_compressed, open_bytes
from hf_clm.data.reading.inputs import DatasetInput, FileInput, Input
from hf_clm.data.reading.opening import HEAD_BYTES, read_errors_named
from hf_clm.system.encoding import detect_encoding

_USUAL_COMPRESSION = 3
_SAMPLE_BYTES = 1 << 20
_MOST_DECOMPRESSED_BYTES = 1 << 28
_DECOMPRESSED_AT_ONCE = 1 << 22
_GZIP_WINDOW_BITS = 31
_ARROW_FILE_MAGIC = b"ARROW1"


class Extent(NamedTuple):
    work: int  # the bytes that it holds, uncompressed
    positions: int  # the bytes of a text file's UTF-8 stream, or the rows of a table


def guessed_work(item: Input) -> int:
    """Without opening it."""
    if not isinstance(item, FileInput):
        return measure(item).work
    seems_compressed = item.format == "parquet" or PurePath(item.label.lower()).suffix in COMPRESSED_SUFFIXES
    return item.size * _USUAL_COMPRESSION if seems_compressed else item.size


def measure(item: Input) -> Extent:
    """An input that cannot be split has one position."""
    if isinstance(item, DatasetInput) and isinstance(item.dataset, datasets.Dataset):
        table = item.dataset.data  # The data set may be a choice of its rows.
        return Extent(work=table.nbytes * len(item.dataset) // max(1, len(table)), positions=len(item.dataset))
    if not isinstance(item, FileInput):
        return Extent(work=item.size, positions=1)
    with read_errors_named(item.path):
        if item.format == "parquet":
            groups = row_groups(item)
            return Extent(
                work=max(item.size, sum(group.total_byte_size for group in groups)),
                positions=sum(group.num_rows for group in groups),
            )
        size = _decompressed_size(item) if is_compressed(item.path) else item.size
        if item.format == "arrow":
            return _arrow_extent(item, size)
        utf8_size = round(size * _utf8_bytes_per_byte(item))
        return Extent(work=utf8_size, positions=utf8_size)


def row_groups(file: FileInput) -> list[pq.RowGroupMetaData]:
    with read_errors_named(file.path), open_bytes(file.path) as stream:
        metadata = pq.read_metadata(stream)
    return [metadata.row_group(group) for group in range(metadata.num_row_groups)]


def _decompressed_size(file: FileInput) -> int:
    with file.path.open("rb") as stream:
        sample = stream.read(_SAMPLE_BYTES)
    codec = codec_of(file.path)
    damage_error = codec.damage_error if codec else zlib.error
    unread = sample
    size = 0
    # Parallel compressors write many short streams.
    while unread and size < _MOST_DECOMPRESSED_BYTES:
        decompressor = codec.new_decompressor() if codec else zlib.decompressobj(_GZIP_WINDOW_BITS)
        try:
            while size < _MOST_DECOMPRESSED_BYTES and (data := decompressor.decompress(unread, _DECOMPRESSED_AT_ONCE)):
                size += len(data)
                unread = getattr(decompressor, "unconsumed_tail", b"")  # Only zlib wants its input again.
                if decompressor.eof:
                    break
        except damage_error:
            break  # The worker that reads this part reports any damage.
        unread = decompressor.unused_data
    return max(file.size, size * file.size // len(sample))


def _utf8_bytes_per_byte(file: FileInput) -> float:
    with open_bytes(file.path) as stream:
        head = stream.read(HEAD_BYTES)
    encoding = detect_encoding(head).name
    if encoding == "utf-8":
        return 1
    return len(head.decode(encoding, "replace").encode()) / len(head)


def _arrow_extent(file: FileInput, size: int) -> Extent:
    with open_bytes(file.path) as stream:
        has_file_layout = stream.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC
        stream.seek(0)
        if has_file_layout:
            reader = pa.ipc.open_file(stream)
            batches = reader.num_record_batches
            if not batches:
                return Extent(work=size, positions=1)
            first = reader.get_batch(0)
            return Extent(work=max(size, first.nbytes * batches), positions=len(first) * batches)

        rows = 0
        for batch in pa.ipc.open_stream(stream):
            rows += len(batch)
            if stream.tell() >= _SAMPLE_BYTES:
                break
        return Extent(work=size, positions=round(rows * size / stream.tell()))
