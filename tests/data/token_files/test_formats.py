"""Each format gives the ids and the documents that were written, and a damaged file a clear error."""

import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

from hf_clm import UserError
from hf_clm.data.token_files import datatrove, megatron, npy, reader
from tests import support
from tests.data.token_files import files
from tests.data.token_files.files import END, entry_of, ids_of, joined, prepared, rows_of, write

ROWS = files.documents(30)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    for module in (megatron, datatrove, npy):
        monkeypatch.setattr(module, "CHUNK_ITEMS", 4)
    monkeypatch.setattr(reader, "_SCAN_TOKENS", 7)


def places_of(data):
    corpus = data.train.corpus
    return [str(corpus.places.at(start)) for start in corpus.bounds[:-1].tolist()]


@pytest.mark.parametrize("dtype", files.MEGATRON_CODES)
def test_every_type_of_megatrons(dtype):
    data = prepared(files.megatron("a", ROWS, dtype), packing=False)
    assert ids_of(data.train) == ROWS
    assert torch.as_tensor(data.train[0]["input_ids"].copy()).long().tolist() == ROWS[0]


@pytest.mark.parametrize("modes", [b"", bytes(13)])
def test_megatrons_documents_of_several_sequences_or_none(modes):
    lengths = [0, 2, 3, 0, *[1] * 6, 0, 4, 2]
    ids = list(range(10, 27))
    write("a.bin", np.array(ids, "uint16").tobytes())
    # The last document has not been ended.
    write("a.idx", files.megatron_index(lengths, [0, 1, 1, 4, 10, 11, 11, 12], modes=modes))
    data = prepared("a", packing=False)
    assert ids_of(data.train) == [ids[:5], ids[5:11], ids[11:15], ids[15:]]
    assert places_of(data) == [f"a.bin, document {number}" for number in (3, 4, 7, 8)]
    assert (entry_of(data)["documents"], entry_of(data)["skipped_by_reason"]) == (4, {"empty": 4})


def test_files_of_all_formats_are_laid_end_to_end_with_nothing_added():
    paths = [
        files.megatron("a", files.texts(3)),
        files.megatron("empty", []),
        files.llm_c("b.bin", ROWS[:3]),
        files.llm_c("c.bin", ROWS[3:5], magic=20240801, version=7, dtype="uint32"),
        write("empty.npy", b""),
        files.flat("d.bin", ROWS[5:9], "int32"),
        files.npy("e.npy", np.array(joined(ROWS[9:]), ">i8")),
    ]
    expected = joined(files.texts(3) + ROWS)
    for packing in (None, True):
        blocks = ids_of(prepared(paths, token_dtype="int32", block_size=50, packing=packing).train)
        assert blocks == [expected[start : start + 50] for start in range(0, len(expected), 50)]
    assert rows_of(paths, token_dtype="int32") == files.texts(3) + ROWS


@pytest.mark.parametrize("dtype", ["i1", "u1", "<i2", ">u2", "<u4", ">i4", "<i8", ">u8"])
def test_npy_of_any_integer_type(dtype):
    assert rows_of(files.npy("a.npy", np.array(joined(ROWS), dtype))) == ROWS


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_the_rows_of_a_two_dimensional_npy_are_its_documents(version):
    table = np.array(joined(ROWS)[:90]).reshape(10, 9)
    with open("a.npy", "wb") as file:
        np.lib.format.write_array(file, table, version=version)
    data = prepared("a.npy", packing=False)
    assert ids_of(data.train) == table.tolist()
    assert places_of(data) == [f"a.npy, row {number}" for number in range(1, 11)]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "uint32", "int64"])
@pytest.mark.parametrize("name", ["nanogpt.bin", "olmo.npy"])
def test_without_a_header_the_type_is_a_setting(name, dtype):
    files.flat(name, ROWS, dtype)
    assert rows_of(name, token_dtype=dtype) == ROWS
    assert rows_of([{"path": name, "token_dtype": dtype}]) == ROWS


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_without_that_setting_nothing_is_guessed(dtype):
    with pytest.raises(UserError, match=r"a\.bin does not state the type of its ids\. Set token_dtype"):
        prepared(files.flat("a.bin", ROWS, dtype))


def test_a_type_that_is_too_narrow_is_pointed_out(capsys):
    prepared(files.flat("a.bin", ROWS, "uint32"), token_dtype="uint32")
    assert not capsys.readouterr().err
    prepared("a.bin", token_dtype="uint16")
    assert "Is token_dtype uint16 too narrow?" in capsys.readouterr().err


def test_the_end_of_text_id_may_begin_documents_or_end_them():
    texts = files.texts(5)
    begun = [[END, *text] for text in texts]
    assert rows_of(files.flat("a.bin", begun), token_dtype="uint16") == begun
    assert rows_of(files.llm_c("b.bin", begun)) == begun
    # Where a shard is cut within documents at both ends, the format's habit decides.
    assert rows_of(files.llm_c("c.bin", [texts[0], *begun])) == [texts[0], *begun]
    assert rows_of(files.flat("d.bin", [*ROWS, texts[0]]), token_dtype="uint16") == [*ROWS, texts[0]]
    data = prepared(["b.bin", "c.bin"])
    assert places_of(data)[4:7] == ["b.bin, document 5", "c.bin, document 1", "c.bin, document 2"]


def test_the_start_id_marks_documents_where_there_is_no_other():
    begun = [[1, *text] for text in files.texts(5)]
    assert rows_of(files.llm_c("a.bin", [[7, 8], *begun], magic=20240801, version=7, dtype="uint32")) == [
        [7, 8],
        *begun,
    ]
    assert rows_of(files.npy("b.npy", joined(begun))) == begun
    both = [[*row, 1, 9, END] for row in begun]
    assert rows_of(files.npy("c.npy", joined(both))) == both


def test_files_without_the_marker(capsys):
    path = files.npy("a.npy", joined(files.texts(3)))
    assert rows_of(path) == [joined(files.texts(3))]
    assert "the end-of-text id 2 divides no file" in capsys.readouterr().err
    config = support.tiny_config("llama", eos_token_id=None)
    assert ids_of(prepared(path, config=config).train) == [joined(files.texts(3))]
    with pytest.raises(UserError, match="eos_token_id"):
        prepared(path, config=config, packing=False)


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_datatroves_own_format(dtype):
    rows = [*files.texts(9), [], [5, 6]]
    files.flat("d/a.ds", rows, dtype)
    write("d/a.ds.index", np.cumsum([len(row) for row in rows]).tobytes())
    write("d/a.ds.metadata", b"gpt2|2\n100\n100 T")
    for path in ("d", "d/*", "d/a.ds", "d/a.ds.index"):
        data = prepared(path, packing=False)
        assert ids_of(data.train) == [row for row in rows if row]
    assert places_of(data)[-1] == "d/a.ds, document 11"
    write("d/a.ds", Path("d/a.ds").read_bytes()[:-2])
    with pytest.raises(UserError, match="not a pair"):
        prepared("d")


def test_datatroves_masks_choose_the_targets_and_count_as_data():
    rows = files.texts(6)
    for name in "abc":
        files.flat(f"d/{name}.ds", rows)
        write(f"d/{name}.ds.index", np.cumsum([len(row) for row in rows]).tobytes())
    without_mask = prepared("d").identity
    ids = joined(rows)
    write("d/b.ds.loss", bytes(each % 2 for each in ids))
    data = prepared("d", block_size=16)
    labels = joined(sample.get("labels", sample["input_ids"]).tolist() for sample in data.train)
    assert labels == [*ids, *(each if each % 2 else -100 for each in ids), *ids][: len(labels)]
    assert len(labels) > 2 * len(ids) and prepared("d").identity != without_mask

    cut("d/b.ds.loss", 5)
    with pytest.raises(UserError, match=r"b\.ds\.loss has 5 bytes, but it needs one for each id"):
        prepared("d")


def edit(path, place, content):
    old = Path(path).read_bytes()
    write(path, old[:place] + content + old[place + len(content) :])


def cut(path, size):
    write(path, Path(path).read_bytes()[:size])


POINTERS = 34 + 4 * len(ROWS)
DAMAGE_TO_A_PAIR = [
    (lambda: cut("a.bin", -2), r"a\.bin has .* bytes, but a\.idx describes .* cut off, or the two are not a pair"),
    (lambda: files.flat("a.bin", ROWS + ROWS), "the two are not a pair"),
    (lambda: cut("a.idx", -8), r"a\.idx has .* cut off or damaged"),
    (lambda: cut("a.idx", 20), r"a\.idx is cut off within its header"),
    (lambda: cut("a.idx", 0), r"a\.idx is cut off within its header"),
    (lambda: edit("a.idx", 0, b"TNTIDX\0\0"), r"a\.idx is not an index in Megatron's format"),
    (lambda: edit("a.idx", 9, b"\2"), "version 2 of Megatron's index"),
    (lambda: edit("a.idx", 17, b"\x0b"), "the type 11"),
    (lambda: edit("a.idx", 18, struct.pack("<Q", 2**63)), "cut off or damaged"),
    (lambda: edit("a.idx", POINTERS + 8 * 5, b"\1"), "sequence 6 does not follow"),
    (lambda: edit("a.idx", 34 + 4 * 7, struct.pack("<i", -1)), "sequence 8 does not follow"),
    (lambda: edit("a.idx", POINTERS + 8 * len(ROWS) + 8 * 9, b"\3"), "document 9 are out of order"),
    (lambda: edit("a.idx", POINTERS + 8 * len(ROWS) + 8 * 30, b"\x50"), "document 30 are out of order"),
    (lambda: Path("a.bin").unlink(), r"a\.idx is the index of a\.bin, which is missing"),
    (lambda: Path("a.idx").unlink(), r"a\.idx is missing"),
]


@pytest.mark.parametrize(("damage", "message"), DAMAGE_TO_A_PAIR)
def test_a_damaged_pair(damage, message):
    files.megatron("a", ROWS)
    damage()
    with pytest.raises(UserError, match=message):
        prepared("a")


class Explodes:
    def __reduce__(self):
        return open, ("exploded", "w")


UNFIT_FILES = [
    ("a.bin", lambda: cut(files.flat("a.bin", ROWS), -1), "no multiple of the 2 of token_dtype uint16"),
    ("a.bin", lambda: cut(files.llm_c("a.bin", ROWS), -2), "its header states .* It is cut off"),
    ("a.bin", lambda: cut(files.llm_c("a.bin", ROWS), 100), "cut off within its header"),
    ("a.bin", lambda: files.llm_c("a.bin", ROWS, dtype="uint32"), "its header states .* ids of uint16"),
    ("a.bin", lambda: files.llm_c("a.bin", ROWS, version=2), "version 2 of llm.c's header"),
    ("a.bin", lambda: files.llm_c("a.bin", ROWS, magic=20240522), "multiple-choice"),
    ("a.bin", lambda: torch.save(torch.arange(9), "a.bin"), "compressed or an archive"),
    ("a.bin", lambda: write("a.bin", gzip.compress(np.arange(9).tobytes())), "compressed or an archive"),
    ("a.bin", lambda: write("a.bin", b"LITPKDS" + bytes(41)), "LitGPT"),
    ("a.bin", lambda: write("a.bin", b""), "the data set is empty"),
    ("a.npy", lambda: cut(files.npy("a.npy", np.arange(9)), -8), "It is cut off"),
    ("a.npy", lambda: cut(files.npy("a.npy", np.arange(9)), 40), "the header of a.npy cannot be read"),
    ("a.npy", lambda: edit(files.npy("a.npy", np.arange(9)), 10, b"(("), "the header of a.npy cannot be read"),
    ("a.npy", lambda: edit(files.npy("a.npy", np.arange(9)), 6, b"\4"), "its version, 4.0, is unknown"),
    ("a.npy", lambda: files.npy("a.npy", np.array([Explodes()])), "pickled Python objects, which are never loaded"),
    ("a.npy", lambda: files.npy("a.npy", np.ones(9)), "holds float64 values"),
    ("a.npy", lambda: files.npy("a.npy", np.ones(9, bool)), "holds bool values"),
    ("a.npy", lambda: files.npy("a.npy", np.ones((2, 3, 4), int)), r"the shape \(2, 3, 4\)"),
    ("a.npy", lambda: files.npy("a.npy", np.ones((3, 4), int).T), "column by column"),
]


@pytest.mark.parametrize(("name", "make", "message"), UNFIT_FILES)
def test_an_unfit_file(name, make, message):
    make()
    with pytest.raises(UserError, match=message) as error:
        prepared(name, token_dtype="uint16")
    assert name in str(error.value) and not Path("exploded").exists()


@pytest.mark.parametrize(
    ("dtype", "value"), [("uint16", 97), ("int32", -100), ("int64", 2**32 + 5), ("float32", 4.5), ("float64", np.nan)]
)
def test_a_wrong_id_in_a_small_file_is_found_at_once(dtype, value):
    files.megatron("a", [[3, 4, 5], [], [6, value, 7]], dtype)
    place = rf"a\.bin, token 5 \(at byte {4 * np.dtype(dtype).itemsize}\), in document 3"
    with pytest.raises(UserError, match=f"{place}: token id {value} is outside the model's vocabulary of 97"):
        prepared([files.megatron("sound", ROWS), "a"])
