import contextlib
import dataclasses
import io
import json
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub.constants
import pytest
import torch
import transformers
from transformers import TrainingArguments

import hf_clm
from hf_clm.config import launch
from hf_clm.config.settings import from_python
from hf_clm.job.job import Job
from hf_clm.job.preparing import prepare_job
from tests import support
from tests.config.options_table import RUNS, TABLE
from tests.servers import serving


def test_every_field_has_an_entry():
    assert set(TABLE) == {field.name for field in dataclasses.fields(TrainingArguments) if field.init}
    assert all((entry.run in RUNS and entry.shows) or entry.needs for entry in TABLE.values())


def needed(base, folder):
    settings = support.standard_settings(base, folder)
    return {key: settings[key] for key in ("model_name_or_path", "train_file", "validation_file", "output_dir")}


@pytest.mark.parametrize("name", TABLE)
def test_a_wrong_value_gets_one_error_before_the_weights_load(name, base, tmp_path, monkeypatch):
    if name == "tf32" and torch.cuda.is_available():
        pytest.skip("this device may have TF32")
    monkeypatch.setattr(Job, "load_model", lambda job: pytest.fail("the weights were loaded"))
    with pytest.raises(hf_clm.UserError) as raised:
        hf_clm.train({**needed(base, tmp_path), "use_cpu": True, name: TABLE[name].wrong, **TABLE[name].beside})
    message = str(raised.value)
    assert "\n" not in message
    assert name.replace("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs") in message


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"accelerator_config": {"gradient_accumulation_kwargs": 3}}, "accelerator_config: .*must be a mapping"),
        ({"accelerator_config": {"even": True}}, "accelerator_config: .*'even'"),
        ({"activation_checkpointing": True, "activation_checkpointing_kwargs": {"offload": True}}, "is on the CPU"),
        (
            {
                "activation_checkpointing": True,
                "model_name_or_path": None,
                "model_type": "ctrl",
                "config_overrides": "n_layer=1",
            },
            "not supported by CTRL",
        ),
        ({"fsdp": True, "fsdp_config": {"state_dict_type": "WHOLE"}}, "state_dict_type must be"),
        ({"fsdp": True, "activation_checkpointing": True, "fsdp_config": {"activation_checkpointing": True}}, "both"),
        ({"fsdp": True, "fsdp_config": {"transformer_layer_cls_to_wrap": "LlamaBlock"}}, "has no 'LlamaBlock'"),
        ({"fsdp": True, "save_only_model": True, "load_best_model_at_end": True}, "needs whole checkpoints"),
    ],
    ids=str,
)
def test_values_that_are_wrong_only_together(changes, message, settings):
    planning = launch.planning_for(2) if "fsdp" in changes else contextlib.nullcontext()
    with planning, mock.patch.dict(os.environ), pytest.raises(hf_clm.UserError, match=message):
        prepare_job(from_python(settings, changes, []))


@contextlib.contextmanager
def hub_on_loopback():
    """Yields the requests that it gets."""
    requests = []

    def answer(path, body):
        requests.append((path, body))
        if path.endswith("repos/create"):
            return 200, {"url": f"{address}/team/tiny.v-2"}
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            return 200, {"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]}
        if "/commit/" in path:
            return 200, {"commitUrl": f"{address}/team/tiny.v-2/commit/{'0' * 40}", "commitOid": "0" * 40}
        return 200, [] if "/tree/" in path else {}

    with (
        serving(answer) as address,
        mock.patch.multiple(huggingface_hub.constants, ENDPOINT=address, HF_HUB_OFFLINE=False, HF_HUB_DISABLE_XET=True),
        mock.patch.object(huggingface_hub.hf_api.api, "endpoint", address),
        mock.patch("transformers.utils.hub._hf_api", None),  # a client that keeps its first address
    ):
        yield requests


@contextlib.contextmanager
def process_restored():
    """Some options change the whole process."""
    verbosity = transformers.logging.get_verbosity()
    cudnn = torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark
    try:
        with mock.patch.dict(os.environ):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = cudnn


def train(name, base, folder):
    settings = {**needed(base, folder), "use_cpu": True, **RUNS[name]}
    printed = io.StringIO()
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
        process_restored(),
        hub_on_loopback() if name == "hub" else contextlib.nullcontext() as requests,
    ):
        if name == "resumed":
            hf_clm.train(settings, output_dir="first")
        trainer = hf_clm.train(settings | {key: entry.right for key, entry in TABLE.items() if entry.run == name})
        return SimpleNamespace(
            trainer=trainer,
            base=base,
            folder=Path(trainer.args.output_dir).absolute(),
            printed=printed.getvalue().splitlines(),
            requests=requests,
            verbosity=transformers.logging.get_verbosity(),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            seed=torch.initial_seed(),
        )


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", RUNS)
def test_unusual_right_values_have_their_effect(name, base, tmp_path):
    run = train(name, base, tmp_path)
    assert [key for key, entry in TABLE.items() if entry.run == name and not entry.shows(run)] == []
