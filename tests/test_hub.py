import base64
import json

import pytest
from safetensors.torch import load

from tests import support
from tests.servers import serving


@pytest.mark.slow
def test_push_to_hub(settings):
    uploaded = {}

    def answer(path, body):
        if path.endswith("repos/create"):
            return 200, {"url": f"{address}/team/tiny"}
        if "/preupload/" in path:
            return 200, {
                "files": [
                    {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                    for file in json.loads(body)["files"]
                ]
            }
        if "/commit/" in path:
            entries = [json.loads(line) for line in body.splitlines()]
            uploaded.update(
                {e["value"]["path"]: base64.b64decode(e["value"]["content"]) for e in entries if e["key"] == "file"}
            )
            return 200, {"commitUrl": f"{address}/team/tiny/commit/{'0' * 40}", "commitOid": "0" * 40}
        return 200, {}

    with serving(answer) as address:
        given = {
            **settings,
            "push_to_hub": True,
            "hub_model_id": "team/tiny",
            "hub_token": "hf_secret",
            "project": "pets",
        }
        output = support.launch(given, HF_ENDPOINT=address, HF_HUB_OFFLINE="0", HF_HUB_DISABLE_XET="1")
    assert support.distance(load(uploaded["model.safetensors"]), "out") == 0
    assert b"trained with hf-clm" in uploaded["README.md"]
    assert not [name for name in uploaded if "/" in name or name.endswith((".pt", "_lock"))]
    assert "hf_secret" not in output and not any(b"hf_secret" in data for data in uploaded.values())
