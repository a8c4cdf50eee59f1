"""Pushing to a local stand-in for the hub."""

import base64
import json
from pathlib import Path

import pytest
from safetensors.torch import load

from tests import support
from tests.servers import serving

TWO_RUNS = """
hf_clm.train(settings, hub_model_id="team/whole")
hf_clm.train(settings, hub_model_id="team/lora", output_dir="lora", lora_r=2, hub_strategy="checkpoint")
"""


class Hub:
    """Keeps each repository's files, and their names after every commit."""

    def __init__(self, **repositories):
        self.files = repositories
        self.history = {name: [] for name in repositories}
        self.address = None

    def answer(self, path, body):
        if path.endswith("repos/create"):
            return 200, {"url": f"{self.address}/team/{json.loads(body)['name']}"}
        name = path.partition("/team/")[2].partition("/")[0]
        if "/tree/" in path:
            return 200, [{"type": "file", "path": file, "size": 1, "oid": "0" * 40} for file in self.files[name]]
        if "/preupload/" in path:
            asked = json.loads(body)["files"]
            return 200, {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in asked]}
        if "/commit/" in path:
            for entry in map(json.loads, body.splitlines()):
                if entry["key"] == "file":
                    self.files[name][entry["value"]["path"]] = base64.b64decode(entry["value"]["content"])
                if entry["key"] == "deletedFile":
                    del self.files[name][entry["value"]["path"]]
            self.history[name].append(set(self.files[name]))
            return 200, {"commitUrl": f"{self.address}/team/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
        return 200, {}


@pytest.mark.slow
def test_push_to_hub(settings):
    stale = {"adapter_config.json", "adapter_model.safetensors", "model-00001-of-00002.safetensors"}
    theirs = {"LICENSE", "onnx/model.safetensors"}
    hub = Hub(whole={}, lora=dict.fromkeys(stale | theirs, b"old"))
    for name in ("out/notes.txt", "out/data/rows.jsonl", "out/model.safetensors.bak", "lora/.env"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("private")
    settings |= {"push_to_hub": True, "hub_token": "hf_secret", "project": "pets"}
    with serving(hub.answer) as hub.address:
        command = support.command(settings, target=support.script(TWO_RUNS))
        output = support.finish(command, HF_ENDPOINT=hub.address, HF_HUB_OFFLINE="0", HF_HUB_DISABLE_XET="1")

    whole, lora = hub.files["whole"], hub.files["lora"]
    assert "pushing it failed" not in output
    assert support.distance(load(whole["model.safetensors"]), "out") == 0
    assert b"trained with hf-clm" in whole["README.md"]
    assert "metrics.jsonl" in whole
    assert not [name for name in whole if "/" in name or name.endswith((".pt", "_lock"))]
    uploaded = [*whole.values(), *lora.values()]
    assert "hf_secret" not in output
    assert not any(b"hf_secret" in data or data == b"private" for data in uploaded)

    assert support.distance(load(lora["model.safetensors"]), "lora") == 0
    assert not stale & lora.keys()
    assert theirs <= lora.keys()
    assert lora["adapter/adapter_model.safetensors"] == Path("lora/adapter/adapter_model.safetensors").read_bytes()
    assert "adapter/adapter_config.json" in hub.history["lora"][0]
    assert "last-checkpoint/optimizer.pt" in lora
