"""Stores and runs from when a table's nulls were trained on. The files in format-1-tables are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest

import hf_clm
from hf_clm.config.settings import from_python
from hf_clm.data.store.encoder import Encoder
from hf_clm.job.preparing import prepare_job
from tests import support
from tests.data.loading import documents_of

HERE = Path(__file__).parent / "format-1-tables"
FACTS = support.read(HERE, "facts.json")


@pytest.fixture(autouse=True)
def _copied(_in_own_folder):
    shutil.copytree(HERE, ".", dirs_exist_ok=True)


def job(**given):
    return prepare_job(from_python(FACTS["settings"], given, ()))


@pytest.mark.parametrize("run", FACTS["stopped"], ids=["stored", "streamed"])
def test_a_stopped_run_continues_on_its_old_tokens(run, capsys):
    assert hf_clm.train(FACTS["settings"], **run["given"]).args.output_dir == run["folder"]
    assert capsys.readouterr().out.count("continues on the tokens that it began with") == 1
    for name, values in run["weights"].items():
        assert support.weights(run["folder"])[name].flatten().tolist() == pytest.approx(values, abs=1e-5)


def test_a_new_run_gets_the_tokens_of_the_json():
    found, wanted = (job(train_file=name, run_name="new").data.train for name in ("calls.parquet", "calls.jsonl"))
    assert documents_of(found.corpus) == documents_of(wanted.corpus)


@pytest.mark.parametrize("run", FACTS["folders"], ids=lambda run: json.dumps(run["given"]))
def test_other_data_keeps_its_store_and_its_run_folder(run, monkeypatch):
    if not run["given"]["streaming"]:
        monkeypatch.setattr(Encoder, "encode", None)
    assert str(job(**run["given"]).folder) == run["folder"]


def test_a_changed_token_in_an_old_store_is_noticed(capsys):
    wanted = documents_of(job(train_file="texts.parquet", cache_dir="fresh").data.train.corpus)
    first = b"".join(token.to_bytes(2, "little") for token in wanted[0])
    (part,) = (path for path in Path("cache").rglob("*.arrow") if first in path.read_bytes())
    part.write_bytes(part.read_bytes().replace(first, first[2:] + first[:2]))
    assert documents_of(job(train_file="texts.parquet").data.train.corpus) == wanted
    assert f"{part} is damaged" in capsys.readouterr().err
