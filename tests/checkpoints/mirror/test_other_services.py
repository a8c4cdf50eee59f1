"""The real clients for gs:// and hf://, against stand-ins that can also be written to."""

import base64
import json
import os
import re
from urllib.parse import parse_qsl, unquote

import huggingface_hub
import pytest

from hf_clm.checkpoints.mirror import object_storage, place
from hf_clm.errors import UserError
from hf_clm.system import urls
from tests import mock_storage
from tests.checkpoints.mirror.runs import fetch, files, new_run, save, send_all

pytest_plugins = ["tests.mock_storage"]
pytestmark = pytest.mark.slow


class Handler(mock_storage._Handler):
    def do_POST(self):
        path, _, query = self.path.partition("?")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.change(self, path, dict(parse_qsl(query)), body)

    do_DELETE = do_POST

    def send_range(self, content):
        return super().send_range(content) if self.headers["Range"] else self.send(200, content)


class Gcs(mock_storage.Gcs):
    def contents(self):
        return {key: content for key, (content, _) in self.stored.items()}

    def change(self, request, path, query, body):
        if path.startswith("/session/"):
            return self.add_to_upload(request, unquote(path.removeprefix("/session/")), body)
        if "/b/bucket/" not in path:
            return request.send(404)
        if query.get("uploadType") == "resumable":
            self.upload = b""
            return request.send(200, headers={"Location": f"{self.address}/session/{json.loads(body)['name']}"})
        if query.get("uploadType") == "multipart":
            _, details, content, _ = body.split(body.split()[0])
            key = json.loads(details.partition(b"\n\n")[2])["name"]
            self.put({key: content.partition(b"\n\n")[2].removesuffix(b"\n")})
            return request.send(200, self.details(key))
        source, _, key = map(unquote, path.partition("/b/bucket/o/")[2].partition("/rewriteTo/b/bucket/o/"))
        if request.command == "DELETE":
            return request.send(204 if self.stored.pop(source, None) else 404)
        self.put({key: self.stored[source][0]})
        return request.send(200, {"done": True, "resource": self.details(key)})

    def add_to_upload(self, request, key, body):
        self.upload += body
        if request.headers["Content-Range"].endswith("/*"):
            return request.send(308, headers={"Range": f"bytes=0-{len(self.upload) - 1}"})
        self.put({key: self.upload})
        return request.send(200, self.details(key))


class Hub(mock_storage.Hub):
    def contents(self):
        return self.commits[self.branches["main"]]

    def change(self, request, path, query, body):
        stored = self.contents()
        if "/team/rows/" not in path:
            return request.send(404, headers={"X-Error-Code": "RepoNotFound"})
        if "/preupload/" in path:
            modes = [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return request.send(200, {"files": modes})
        if "/paths-info/" in path:
            wanted = {value for _, value in parse_qsl(body.decode())}
            return request.send(200, [entry for entry in self.tree(stored, "", True) if entry["path"] in wanted])
        lines = [json.loads(line) for line in body.splitlines()]
        added = [line["value"] for line in lines if line["key"] == "file"]
        commit = self.put({file["path"]: base64.b64decode(file["content"]) for file in added})
        for line in lines:
            if line["key"] == "deletedFile":
                del self.commits[commit][line["value"]["path"]]
        return request.send(
            200, {"commitUrl": f"{self.address}/datasets/team/rows/commit/{commit}", "commitOid": commit}
        )


@pytest.mark.parametrize(("service", "writable"), [("gcs", Gcs), ("hub", Hub)])
def test_a_run_is_sent_replaced_pruned_and_fetched(service, writable, request, monkeypatch):
    server = request.getfixturevalue(service)
    server.__class__, server.RequestHandlerClass = writable, Handler
    server.put({"theirs.txt": b"mine"})
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(object_storage, "PART_BYTES", 2**18)
    urls.begin_job(urls.Access())
    root = place.root(f"{server.url}/runs")
    assert root.names() == []
    root.check_writing()
    with pytest.raises(UserError):
        place.root(re.sub("bucket|rows", "missing", server.url) + "/runs").check_writing()

    folder = new_run()
    for step in (1, 2, 2):
        save(folder, step, weights=os.urandom(600_000), limit=1)
        send_all(folder, root.below("out"), limit=1)
    assert root.names() == ["out"]
    assert files(fetch(root.below("out"), "fetched").path) == files("out")
    assert server.contents().keys() == {"theirs.txt", "runs/out/_hf-clm-mirror.json"} | {
        f"runs/out/{name}" for name in files("out")
    }
