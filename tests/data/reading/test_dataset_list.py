import pytest

import hf_clm
from hf_clm.config.arguments import DataArguments
from hf_clm.data.reading import dataset_list
from tests import support


@pytest.fixture(autouse=True)
def _two_folders():
    for name in "ab":
        support.write_jsonl(f"{name}/train.jsonl", [{"text": f"{name}{number}"} for number in range(4)])


def load(entries, **options):
    return dataset_list.load(DataArguments(datasets=entries, **options), hub={"cache_dir": "cache"})


@pytest.mark.parametrize("streaming", [False, True])
def test_the_entries_lie_end_to_end(streaming):
    loaded = load([{"path": "b"}, {"path": "json", "data_dir": "a"}], streaming=streaming)
    assert [row["text"] for row in loaded.dataset["train"]] == ["b0", "b1", "b2", "b3", "a0", "a1", "a2", "a3"]
    assert [file.parent.name for file in loaded.local_files] == ["b", "a"]


def test_a_fraction_of_zero_takes_no_row():
    loaded = load([{"path": "a", "fraction": 0}, {"path": "b", "fraction": 2}])
    assert [row["text"] for row in loaded.dataset["train"]] == ["b0", "b1", "b2", "b3"]


@pytest.mark.parametrize(
    ("entries", "options", "message"),
    [
        ([{"path": "a"}, {"path": "b", "split": "dev"}], {}, "entry 2: cannot load 'b'.*dev"),
        ([{"path": "a", "columns": ["body"]}], {}, "entry 1: cannot load 'a'.*body"),
        ([{"path": "a"}, {"path": "json", "data_files": "numbers.jsonl"}], {}, "columns do not fit together"),
        ([{"path": "a"}], {"test_split_size": 0.9}, "leaves none of the 4 rows"),
    ],
    ids=str,
)
def test_mistakes(entries, options, message):
    support.write_jsonl("numbers.jsonl", [{"text": 1}])
    with pytest.raises(hf_clm.UserError, match=message):
        load(entries, **options)


@pytest.mark.slow
def test_what_a_run_wrote_is_not_read_as_data(settings):
    support.write_jsonl("mixed/rows.jsonl", support.id_rows(8))
    hf_clm.train(settings, output_dir="mixed/out", max_steps=1)
    with pytest.raises(hf_clm.UserError, match="a run wrote that"):
        load([{"path": "json", "data_dir": "mixed"}])
