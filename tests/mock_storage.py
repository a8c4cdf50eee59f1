"""Small stand-ins on loopback for Google Cloud Storage's JSON API and for the hub. The real clients talk to them.

A test module gets the fixtures `gcs` and `hub` with `pytest_plugins = ["tests.mock_storage"]`. PYTEST_DONT_REWRITE
"""

import base64
import contextlib
import hashlib
import itertools
import json
import re
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote

import fsspec
import huggingface_hub
import pytest

SIGNATURE = "signature-that-must-never-be-shown"
_PAGE = 1000


class _Server(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.bodies_to_cut = 0  # So many of the next files' bodies lose their second half.
        self.refuses = False

    @contextlib.contextmanager
    def running(self):
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        with self:
            yield self
            self.shutdown()


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.requests.append(self.path)
        path, _, query = self.path.partition("?")
        self.server.answer(self, path, dict(parse_qsl(query)))

    def send(self, status, body=b"", headers=None, cut=False):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)

    def send_range(self, content):
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        cut = self.server.bodies_to_cut > 0
        self.server.bodies_to_cut -= cut
        self.send(206, content[first : last + 1], cut=cut)

    def log_message(self, *_):
        pass


class Gcs(_Server):
    url = "gs://bucket"

    def __init__(self):
        super().__init__()
        self.stored = {}  # each key's content and generation
        self.generations = itertools.count(1)

    def put(self, objects):
        self.stored |= {key: (content, str(next(self.generations))) for key, content in objects.items()}

    def details(self, key):
        content, generation = self.stored[key]
        checksum = base64.b64encode(zlib.crc32(content).to_bytes(4)).decode()
        return {"name": key, "size": str(len(content)), "generation": generation, "crc32c": checksum}

    def answer(self, request, path, query):
        bucket, key = re.search(r"/b/([^/]+)(?:/o/?(.*))?", path).groups()
        if self.refuses:
            return request.send(403, {"error": {"code": 403, "message": "The caller does not have permission"}})
        if bucket != "bucket":
            return request.send(404)
        if key is None:
            return request.send(200, {"name": bucket})
        if not key:
            return request.send(200, self.listing(query))
        content, generation = self.stored.get(unquote(key), (None, None))
        if content is None or query.get("generation", generation) != generation:
            return request.send(404)
        if query.get("alt") == "media":
            return request.send_range(content)
        return request.send(200, self.details(unquote(key)))

    def listing(self, query):
        prefix, start = query.get("prefix", ""), int(query.get("pageToken", 0))
        keys = sorted(key for key in self.stored if key.startswith(prefix))
        nested = {key for key in keys if query.get("delimiter") and "/" in key.removeprefix(prefix)}
        keys = [key for key in keys if key not in nested]
        page = {
            "kind": "storage#objects",
            "items": [self.details(key) for key in keys[start : start + _PAGE]],
            "prefixes": sorted({prefix + key.removeprefix(prefix).partition("/")[0] + "/" for key in nested}),
        }
        return page | ({"nextPageToken": str(start + _PAGE)} if start + _PAGE < len(keys) else {})


class Hub(_Server):
    """One data set. As on the real hub, a file's address leads on to a signed one."""

    url = "hf://datasets/team/rows"

    def __init__(self):
        super().__init__()
        self.commits = {}  # each commit's files
        self.branches = {}
        self.token = None  # With one, the data set is private.

    def put(self, objects, branch="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = self.commits.get(self.branches.get(branch), {}) | objects
        self.branches[branch] = commit
        return commit

    def answer(self, request, path, query):
        if path.startswith("/signed/"):
            commit, _, name = unquote(path).removeprefix("/signed/").partition("/")
            return request.send(403) if self.refuses else request.send_range(self.commits[commit][name])
        match = re.fullmatch(r"(?:/api)?/datasets/team/rows/?(\w*)/?([^/]*)/?(.*)", path)
        if not match or (self.token and request.headers["Authorization"] != f"Bearer {self.token}"):
            return request.send(401, headers={"X-Error-Code": "RepoNotFound"})
        action, revision, name = map(unquote, match.groups())
        commit = self.branches.get(revision or "main", revision)
        if commit not in self.commits:
            return request.send(404, headers={"X-Error-Code": "RevisionNotFound"})
        if action == "resolve":
            signed = f"{self.address}/signed/{commit}/{match[3]}?Signature={SIGNATURE}"
            return request.send(302, headers={"Location": signed})
        if action != "tree":
            return request.send(200, {"id": "team/rows", "sha": commit})
        entries = self.tree(self.commits[commit], name, recursive=query["recursive"].lower() == "true")
        return request.send(200, entries) if entries else request.send(404, headers={"X-Error-Code": "EntryNotFound"})

    def tree(self, files, folder, recursive):
        entries = {}
        prefix = f"{folder}/" if folder else ""
        for name, content in files.items():
            below = name.removeprefix(prefix).split("/") if name.startswith(prefix) else []
            for depth in range(1, len(below) + 1 if recursive else min(len(below), 1) + 1):
                path = prefix + "/".join(below[:depth])
                kind = "file" if path == name else "directory"
                entries[path] = {"type": kind, "path": path, "size": len(content)}
                entries[path]["oid"] = hashlib.sha1(content).hexdigest()
        return list(entries.values())


@pytest.fixture
def gcs(monkeypatch):
    with Gcs().running() as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.address)
        monkeypatch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})
        yield server


@pytest.fixture
def hub(monkeypatch):
    with Hub().running() as server:
        constants = huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server
