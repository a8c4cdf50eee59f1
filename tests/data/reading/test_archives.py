"""An archive is read to its last byte or refused."""

import bz2
import gzip
import io
import json
import lzma
import sys
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hf_clm import UserError
from tests.data.loading import documents, load

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ROWS = [[number, number + 1, 7] for number in range(300)]
PARTS = ["".join(json.dumps({"input_ids": row}) + "\n" for row in ROWS[at : at + 100]).encode() for at in (0, 100, 200)]
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),
}
every_compression = pytest.mark.parametrize("suffix", COMPRESSORS)


@every_compression
def test_every_stream_is_read(suffix):
    first, second, third = map(COMPRESSORS[suffix], PARTS)
    whole = [first + second + third, first + COMPRESSORS[suffix](b"") + second + third + bytes(70_001)]
    if suffix in ("gz", "xz"):
        whole.append(first + bytes(8) + second + bytes(1 << 17) + third)
    if suffix == "zst":  # pzstd puts a skippable frame ahead of each
        whole.append(b"".join(b"\x50\x2a\x4d\x18\4\0\0\0size" + frame for frame in (first, second, third)))
    for content in whole:
        Path(f"a.jsonl.{suffix}").write_bytes(content)
        assert documents(f"a.jsonl.{suffix}", chunk_bytes=500) == ROWS


@every_compression
def test_damage_anywhere_is_refused_even_if_bad_rows_are_skipped(suffix):
    first, second, third = map(COMPRESSORS[suffix], PARTS)
    middle = len(second) // 2
    damaged = {
        "the first stream's start": b"??" + first[2:] + second + third,
        "a later stream's start": first + b"??" + second[2:] + third,
        "a later stream's start, zeroed": first + bytes(8) + second[8:] + third,
        "a later stream's middle": first + second[:middle] + b"??" + second[middle + 2 :] + third,
        "rubbish at the end": first + second + third + b"rubbish",
        "rubbish after padding": first + second + third + bytes(1 << 17) + b"x",
        "nothing": b"",
        **{f"cut at {size}": first[:size] for size in (1, 5, len(first) - 1)},
        **{f"cut at {size} of a later stream": first + second[:size] for size in (1, 3, 12, len(second) - 1)},
    }
    if suffix in ("bz2", "zst"):
        damaged["a whole stream zeroed"] = first + bytes(len(second)) + third
    for what, content in damaged.items():
        Path(f"a.jsonl.{suffix}").write_bytes(content)
        with pytest.raises(UserError, match=rf"a\.jsonl\.{suffix} is damaged or cut off"):
            pytest.fail(f"{what}: {load(f'a.jsonl.{suffix}', skip_bad_rows=True)[1]}")


def test_zstd_with_a_long_window():
    """As `zstd --long=30` writes from a pipe. The window's size is the frame's sixth byte."""
    compressor = zstd.ZstdCompressor()
    frame = bytearray(compressor.compress(b"".join(PARTS)) + compressor.flush())
    frame[5] = (30 - 10) << 3
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.decompress(frame)
    Path("a.jsonl.zst").write_bytes(frame)
    assert documents("a.jsonl.zst") == ROWS


@every_compression
def test_a_compressed_table_is_read_to_the_end_too(suffix):
    table, stream = pa.table({"input_ids": ROWS}), io.BytesIO()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    pq.write_table(table, "a.parquet", row_group_size=100)
    for name, content in (("a.arrow", stream.getvalue()), ("a.parquet", Path("a.parquet").read_bytes())):
        file, packed = Path(f"{name}.{suffix}"), COMPRESSORS[suffix](content)
        file.write_bytes(packed)
        assert documents(file) == ROWS
        for damaged in (packed[:-1], packed + b"rubbish"):
            file.write_bytes(damaged)
            with pytest.raises(UserError, match="damaged or cut off"):
                load(file)
    Path(f"a.arrow.{suffix}").write_bytes(COMPRESSORS[suffix](stream.getvalue()) * 2)
    with pytest.raises(UserError, match="goes on after its table ends"):
        load(f"a.arrow.{suffix}")


def test_other_archives_do_not_pass_for_bad_rows():
    Path("rows").write_bytes(PARTS[0])
    with zipfile.ZipFile("zip.jsonl", "w") as archive:
        archive.write("rows")
    with tarfile.open("tar.jsonl.gz", "w:gz") as archive:
        archive.add("rows")
    Path("lz4.jsonl").write_bytes(pa.compress(PARTS[0], "lz4", asbytes=True))
    Path("twice.jsonl.gz").write_bytes(gzip.compress(gzip.compress(PARTS[0])))
    for name in ("zip.jsonl", "tar.jsonl.gz", "lz4.jsonl", "twice.jsonl.gz"):
        with pytest.raises(UserError, match="is an archive"):
            load(name, skip_bad_rows=True)


def test_a_name_that_only_claims_compression():
    Path("a.jsonl.gz").write_bytes(b"".join(PARTS))
    pq.write_table(pa.table({"input_ids": ROWS}), "a.gzip")
    assert documents("a.jsonl.gz") == documents("a.gzip") == ROWS
