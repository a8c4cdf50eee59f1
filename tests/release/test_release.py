"""What a release offered or stored keeps working. The files beside this one are added to, and never regenerated."""

import inspect
import shutil
from pathlib import Path

import pytest

import hf_clm
from hf_clm.checkpoints import manifests
from hf_clm.cli import main, usage
from hf_clm.config import old_names
from hf_clm.config.registry import all_options
from hf_clm.data.store.encoder import Encoder
from tests import support

HERE = Path(__file__).parent
OFFERED = support.read(HERE, "public.json")


@pytest.mark.parametrize(("name", "parameters"), OFFERED["names"].items())
def test_public_names_keep_their_parameters(name, parameters):
    assert name in hf_clm.__all__
    public = getattr(hf_clm, name)
    assert not parameters or list(inspect.signature(public).parameters)[: len(parameters)] == parameters


def test_keys_and_commands_stay():
    assert set(OFFERED["keys"]) <= {*all_options(), *old_names.RENAMED, *old_names.NO_EFFECT}
    assert all(f"\n  {command} " in usage() for command in OFFERED["commands"])


def test_metric_names_stay(text_settings):
    hf_clm.train(text_settings, validation_file={"NAME": text_settings["validation_file"]})
    assert set(OFFERED["metrics"]) <= {name for line in support.lines("out") for name in line}


def test_a_stopped_run_of_format_1_resumes_from_its_token_store(monkeypatch):
    shutil.copytree(HERE / "format-1", ".", dirs_exist_ok=True)
    assert manifests.damage(Path("out/epoch-1")) is manifests.damage(Path("out/checkpoint-4")) is None
    assert main(["report", "out"]) == main(["eval", "out/epoch-1", "--validation_file", "held.jsonl"]) == 0
    monkeypatch.setattr(Encoder, "encode", None)
    assert main(["train", "out/args.json"]) == 0
    assert support.distance("out", "expected") < 1e-5
    assert support.logged("out", "train/loss")[:4] == support.logged(HERE / "format-1/out", "train/loss")
    assert support.logged("out", "optimizer_step") == [1, 2, 3, 3, 4, 5, 6, 6]


def test_a_newer_format_is_refused():
    shutil.copytree(HERE / "format-1", ".", dirs_exist_ok=True)
    manifest = Path("out/checkpoint-4/manifest.json")
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(hf_clm.UserError, match="newer hf-clm"):
        hf_clm.train("out/args.json")
