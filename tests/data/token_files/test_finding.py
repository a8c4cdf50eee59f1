"""Which paths stand for token files, and which keep their meaning as rows."""

import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hf_clm import UserError
from hf_clm.config.arguments import DataArguments
from hf_clm.data.preparation import discover
from hf_clm.system import console
from tests import support
from tests.data.token_files import files
from tests.data.token_files.files import entry_of, ids_of, joined, prepared, rows_of, write

ROWS = files.documents(12)
AS_JSON = "".join(json.dumps({"input_ids": row}) + "\n" for row in ROWS).encode()
HASH = "0123456789abcdef" * 2


@pytest.fixture(autouse=True)
def _notes_anew():
    console.forget_notes()


@pytest.fixture
def text_model(tokenizer):
    return {"tokenizer": tokenizer, "config": support.tiny_config("llama", vocab_size=len(tokenizer))}


@pytest.mark.parametrize(
    "path",
    ["d/v1.0", "d/v1.0.bin", "d/v1.0.idx", ["d/v1.0.idx", "d/v1.0.bin"], "d", "d/*", "d/**", "d/*.idx", "d/v*.0"],
)
def test_a_pair_counts_once_however_it_is_named(path):
    files.megatron("d/v1.0", ROWS)
    write("d/README.md", b"Some tokens.")
    # Megatron itself leaves these when it trains.
    files.npy(f"d/v1.0/cache/GPTDataset_indices/{HASH}-GPTDataset-train-shuffle_index.npy", np.arange(9))
    write(f"d/v1.0/cache/GPTDataset_indices/{HASH}-GPTDataset-train-description.txt", b"{}")
    files.npy("d/v1.0_train_indexmap_10ns_8sl_1234s_doc_idx.npy", np.arange(9))
    data = prepared(path, packing=False)
    assert ids_of(data.train) == ROWS and entry_of(data)["files"] == 1
    assert "d/v1.0.idx" not in entry_of(data)["left_out"]


def test_a_folders_names_mark_splits():
    files.llm_c("d/web_train_000001.bin", ROWS[:4])
    files.llm_c("d/web_train_000002.bin", ROWS[4:9])
    files.llm_c("d/web_val_000000.bin", ROWS[9:])
    for choice in ({"validation_file": "d"}, {"dataset_test_split": "validation"}):
        data = prepared("d", packing=False, **choice)
        assert ids_of(data.train) == ROWS[:9] and ids_of(data.eval_dataset) == ROWS[9:]
    with pytest.raises(UserError, match="dataset_train_split chooses from a folder"):
        prepared("d/*.bin", dataset_train_split="train")


def test_an_index_without_its_data_is_not_passed_over():
    files.megatron("d/a", ROWS)
    files.megatron("d/b", ROWS)
    for lost in ("d/b.bin", "d/a.bin"):
        Path(lost).unlink()
        with pytest.raises(UserError, match=f"is the index of {lost}, which is missing"):
            prepared("d")


@pytest.mark.parametrize(
    "name, token_dtype", [("d/a.bin", None), ("d/a.bin", "uint8"), ("d/a.npy", "uint16"), ("d/a.idx", None)]
)
@pytest.mark.parametrize("form", ["plain", "gzip", "utf-16", "parquet"])
def test_rows_under_such_a_name_are_still_rows(form, name, token_dtype):
    write(name, {"gzip": gzip.compress(AS_JSON), "utf-16": AS_JSON.decode().encode("utf-16-le")}.get(form, AS_JSON))
    if form == "parquet":
        pq.write_table(pa.table({"input_ids": ROWS}), name)
    for path in (name, "d", "d/*"):
        assert ids_of(prepared(path, token_dtype=token_dtype).train) == ROWS  # Token files would be packed.


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le"])
def test_so_is_text(encoding, text_model):
    write("a.bin", "the cat sat\non the mat".encode(encoding))
    assert entry_of(prepared("a.bin", **text_model))["column"] == "text"


def test_ids_that_are_the_bytes_of_a_text_go_by_token_dtype():
    text = list(b"THE CAT SAT\nON THE MAT")
    for dtype in ("uint8", "uint16"):
        assert ids_of(prepared(files.flat("a.bin", [text], dtype), token_dtype=dtype).train) == [text]


@pytest.mark.parametrize("token_dtype", [None, "uint16"])
def test_a_folder_of_rows_leaves_token_files_out(token_dtype):
    write("d/rows.jsonl", AS_JSON)
    files.megatron("d/pair", ROWS)
    files.npy("d/rows.npy", np.arange(9))
    files.megatron("d", ROWS[:2])
    Path("d/broken.bin").symlink_to("nothing")
    data = prepared("d", token_dtype=token_dtype)
    assert ids_of(data.train) == ROWS
    assert entry_of(data)["left_out"].keys() == {"d/broken.bin", "d/pair.bin", "d/pair.idx", "d/rows.npy"}
    Path("d/broken.bin").unlink()
    with pytest.raises(
        UserError, match=r"token files, such as d/pair\.bin, and for other files, such as d/rows\.jsonl"
    ):
        prepared("d/*")


def test_nanogpts_script_is_no_data_with_token_dtype():
    files.flat("d/train.bin", ROWS)
    files.flat("d/val.bin", ROWS[:2])
    write("d/prepare.py", b"print('the cat')\n")
    assert rows_of("d", token_dtype="uint16") == ROWS


@pytest.mark.parametrize(
    "tokens, text, lines, token_dtype, fix",
    [
        ("train.bin", "prepare.py", 99, None, "'d/train.bin', with token_dtype"),
        ("train.bin", "input.txt", 99, "uint16", "'d/train.bin'. For the rows give 'd/*.txt'"),
        ("train.bin", "input.txt", 99, None, None),
        ("pair", "run.sh", 99, None, "'d/*.bin'. For the rows give 'd/*.sh'"),
        ("pair", "merges.txt", 1, None, "'d/*.bin'. For the rows give 'd/*.txt'"),
        ("pair", "input.txt", 99, None, None),
        ("web_train_1.npy", "prepare.py", 1, None, "'d/*train*.npy'. For the rows give 'd/*.py'"),
        ("fixture.npy", "module.py", 99, None, None),
        ("index.bin", "input.txt", 1, None, None),
    ],
)
def test_a_new_run_is_refused_where_the_rows_seem_to_be_only_notes(tokens, text, lines, token_dtype, fix, capsys):
    writers = {"": files.megatron, ".bin": files.flat, ".npy": lambda path, rows: files.npy(path, joined(rows))}
    writers[Path(tokens).suffix](f"d/{tokens}", [[0, *row] for row in ROWS])  # The 0 keeps it from passing for UTF-16.
    write(f"d/{text}", b"the cat\n" * lines)
    (source,) = discover(DataArguments(train_file="d", token_dtype=token_dtype), hub={}, evaluate=False).train
    assert source.files() == [Path("d", text)]  # A stored run goes on with these.
    if fix:
        assert fix in source.split_choice_error
    else:
        assert source.split_choice_error is None and "is left out, since" in capsys.readouterr().out


@pytest.mark.parametrize("blend", [[0.3, "a", 0.7, "b"], ["0.3", "a", "0.7", "b"], "0.3 a 0.7 b"])
def test_megatrons_way_to_write_weights_gets_ours_as_advice(blend):
    with pytest.raises(UserError, match=r'Write it as \[\{"path": "a", "weight": 0.3\}'):
        prepared(blend)


def test_with_token_dtype_a_named_file_may_have_any_suffix():
    assert rows_of(files.flat("train.tokens", ROWS), token_dtype="uint16") == ROWS
    assert rows_of(write("rows.tokens", AS_JSON), token_dtype="uint16") == ROWS
    files.flat("d/train.bin", ROWS)
    files.flat("d/meta.pkl", ROWS)
    with pytest.raises(UserError, match=r"other files, such as d/meta\.pkl"):
        prepared("d/*", token_dtype="uint16")


def test_a_mask_beside_the_ids_is_not_trained_on():
    files.npy("d/input_ids.npy", joined(ROWS))
    files.npy("d/attention_mask.npy", np.ones(len(joined(ROWS)), int))
    for path in ("d", "d/*.npy"):
        with pytest.raises(UserError, match=r"attention_mask\.npy too, which by its name holds no ids"):
            prepared(path)
    assert entry_of(prepared(["d/input_ids.npy", "d/attention_mask.npy"]))["files"] == 2


def test_metadata_does_not_make_a_folder_one_of_rows():
    files.megatron("pair/a", ROWS)
    write("pair/stats.json", b'{"tokens": 100}')
    data = prepared("pair", packing=False)
    assert ids_of(data.train) == ROWS and list(entry_of(data)["left_out"]) == ["pair/stats.json"]

    files.flat("olmo/part-0.npy", ROWS)
    write("olmo/part-0.csv.gz", gzip.compress(b"0,5,first,web.json.gz,1\n5,9,second,web.json.gz,2\n"))
    assert rows_of("olmo", token_dtype="uint16") == ROWS

    # An array may be anything, so here the rows' mistake is the one to report.
    files.npy("rows/classes.npy", np.arange(9))
    write("rows/a.jsonl", b'{"body": "the cat"}\n')
    with pytest.raises(UserError, match=r"rows/a\.jsonl"):
        prepared("rows")


def test_a_token_dtype_that_contradicts_a_header():
    files.megatron("a", ROWS, "int32")
    for arguments in (
        {"train_file": "a", "token_dtype": "uint16"},
        {"train_file": [{"path": "a", "token_dtype": "uint16"}]},
    ):
        with pytest.raises(UserError, match=r"token_dtype is uint16, but a\.bin states that its ids are int32"):
            prepared(**arguments)
    # Here it is meant for the other file.
    data = prepared("a", validation_file=files.flat("b.bin", ROWS[:2]), token_dtype="uint16", packing=False)
    assert ids_of(data.train) == ROWS and ids_of(data.eval_dataset) == ROWS[:2]


def test_each_entry_of_a_mixture_has_its_own_type():
    entries = [
        {"path": files.flat("a.bin", ROWS)},
        {"path": files.flat("b.bin", ROWS, "int64"), "token_dtype": "int64"},
    ]
    mixture = prepared(entries, token_dtype="uint16").train
    assert [joined(ids_of(source)) for source in mixture.sources] == [joined(ROWS)] * 2


def test_settings_that_do_nothing_are_noted(capsys):
    prepared(write("rows.jsonl", AS_JSON), token_dtype="uint16")
    assert "token_dtype has no effect: no token file needs it" in capsys.readouterr().out
    prepared([{"path": "rows.jsonl", "token_dtype": "uint16"}])
    assert "token_dtype has no effect for rows.jsonl" in capsys.readouterr().out
    prepared(files.megatron("a", ROWS), text_column="body")
    assert "text_column has no effect" in capsys.readouterr().out
    with pytest.raises(UserError, match="a holds token files, which have no columns"):
        prepared([{"path": "a", "columns": {"text": "body"}}])


def test_streaming_is_refused_with_the_fix():
    with pytest.raises(UserError, match=r"a holds tokens already.*set streaming: false"):
        prepared(files.megatron("a", ROWS), streaming=True)
