"""A real S3 server on loopback, moto's, behind a proxy that counts requests and fails on demand.

The fixture `s3` gives a test an empty bucket, and points the S3 clients of this process and its children at the proxy.
A test module gets it with `pytest_plugins = ["tests.object_storage"]`. PYTEST_DONT_REWRITE lets it be imported too.
"""

import atexit
import contextlib
import http.client
import itertools
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

ACCESS_KEY = "AKIATESTACCESSKEY123"
SECRET_KEY = "test-secret-that-must-never-be-shown"
_CHUNK = 2**16
_bucket_numbers = itertools.count()


class Moto:
    """The server has a process of its own, so that what it holds does not count as a test's memory."""

    def __init__(self):
        command = [sys.executable, "-m", "tests.object_storage"]
        root = Path(__file__).parent.parent
        self._process = subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        atexit.register(self._process.kill)
        self._lock = threading.Lock()
        self.port = pickle.load(self._process.stdout)

    def call(self, action, *arguments):
        """Works on the stored objects directly, which is a hundred times quicker than a request for each."""
        with self._lock:
            pickle.dump((action, arguments), self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)


@cache
def moto():
    return Moto()


@dataclass
class Request:
    method: str
    key: str  # Within the bucket; empty for a listing.
    query: str
    range: str | None
    sent: int  # Bytes in the request's body.
    received: int = 0  # Bytes in the answer's body.
    dropped: bool = False


class Proxy(ThreadingHTTPServer):
    """Set its attributes at any time."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target_port = target_port
        self.requests: list[Request] = []
        self.down = False  # Every connection is closed without an answer.
        self.drop_every = 0  # Every so-manyth request is cut off, as by `drop_when`.
        # Requests to cut off. A GET loses the second half of its answer; any other is carried out and gets no answer.
        self.drop_when: Callable[[Request], bool] = lambda request: False
        # Called before a request is passed on. It may wait, kill a process, or return a status to answer with.
        self.before: Callable[[Request], int | None] = lambda request: None
        self.lock = threading.Lock()

    def count(self, method=None, key=""):
        """The requests so far with this method, whose key contains `key`."""
        return sum(method in (None, request.method) and key in request.key for request in self.requests)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], OSError):  # A client may be killed in mid-request.
            super().handle_error(request, client_address)


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy = self.server
        self.close_connection = True
        if proxy.down:
            return
        path, _, query = self.path.partition("?")
        length = int(self.headers.get("Content-Length", 0))
        key = unquote(path).removeprefix("/").partition("/")[2]
        request = Request(self.command, key=key, query=query, range=self.headers.get("Range"), sent=length)
        with proxy.lock:
            proxy.requests.append(request)
            request.dropped = proxy.drop_every > 0 and len(proxy.requests) % proxy.drop_every == 0
        request.dropped = request.dropped or proxy.drop_when(request)

        if f"Credential={ACCESS_KEY}/" not in self.headers.get("Authorization", ""):  # moto takes any key.
            return self.refuse(403, length, "InvalidAccessKeyId")
        if status := proxy.before(request):
            return self.refuse(status, length, {403: "AccessDenied", 503: "SlowDown"}.get(status, "InternalError"))
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.target_port)) as target:
            headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            target.request(self.command, self.path, body=self.body(length), headers=headers)
            self.answer(request, target.getresponse())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def body(self, length):
        if self.headers.get("Transfer-Encoding") == "chunked":
            raise NotImplementedError("The proxy needs a Content-Length.")
        while length:
            chunk = self.rfile.read(min(length, _CHUNK))
            if not chunk:
                raise ConnectionError("The client has gone.")
            length -= len(chunk)
            yield chunk

    def answer(self, request, response):
        if request.dropped and request.method != "GET":
            return
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() != "connection":
                self.send_header(name, value)
        self.end_headers()
        left = response.length // 2 if request.dropped else response.length
        while left and (chunk := response.read(min(left, _CHUNK))):
            left -= len(chunk)
            request.received += len(chunk)
            self.wfile.write(chunk)
        self.close_connection = request.dropped

    def refuse(self, status, length, code):
        for _ in self.body(length):
            pass
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


class Bucket:
    """Its methods go around the proxy, so they work in an outage and are not counted."""

    def __init__(self, name, proxy):
        self.name = name
        self.url = f"s3://{name}"
        self.proxy = proxy
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def put(self, objects):
        """Stores bytes by key."""
        moto().call("put", self.name, objects)

    def upload(self, path, key):
        """Stores a file as `key`, or a folder's files under it, and returns the URL."""
        path = Path(path)
        if path.is_file():
            self.put({key: path.read_bytes()})
        else:
            files = [file for file in path.rglob("*") if file.is_file()]
            self.put({f"{key}/{file.relative_to(path).as_posix()}": file.read_bytes() for file in files})
        return f"{self.url}/{key}"

    def objects(self, prefix=""):
        """The bytes of each object whose key begins with `prefix`, by key."""
        return moto().call("objects", self.name, prefix)

    def delete(self, prefix=""):
        moto().call("delete", self.name, prefix)

    def unfinished_uploads(self):
        """The keys of uploads in parts that were neither completed nor aborted."""
        return moto().call("unfinished_uploads", self.name)


@contextlib.contextmanager
def new_bucket():
    """An empty bucket behind a proxy of its own. Clients reach it with `bucket.environment`."""
    name = f"bucket-{next(_bucket_numbers)}"
    moto().call("create", name)
    with Proxy(moto().port) as proxy:
        threading.Thread(target=proxy.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield Bucket(name, proxy)
        finally:
            proxy.down = True
            proxy.shutdown()
            moto().call("delete", name, "")


def forget_clients():
    """A client reads the environment once, and fsspec keeps it. Call this after changing a key or the endpoint."""
    if clients := sys.modules.get("hf_clm.system.remote.clients"):
        clients.forget_clients()
    if s3fs := sys.modules.get("s3fs"):
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def s3(monkeypatch):
    with new_bucket() as bucket:
        for name, value in bucket.environment.items():
            monkeypatch.setenv(name, value)
        forget_clients()
        yield bucket
        forget_clients()


def _serve():
    """Runs until the process that started it ends."""
    import logging

    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.moto_server.werkzeug_app import create_backend_app
    from moto.s3.models import s3_backends
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    server.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    store = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]

    def keys(bucket, prefix):
        return sorted(key for key in list(store.get_bucket(bucket).keys) if key.startswith(prefix))

    def create(bucket):
        store.create_bucket(bucket, "us-east-1")

    def put(bucket, objects):
        for key, content in objects.items():
            store.put_object(bucket, key, content)

    def objects(bucket, prefix):
        found = {key: store.get_object(bucket, key) for key in keys(bucket, prefix)}
        return {key: stored.value for key, stored in found.items() if stored}

    def delete(bucket, prefix):
        for key in keys(bucket, prefix):
            store.delete_object(bucket, key)

    def unfinished_uploads(bucket):
        return sorted(upload.key_name for upload in store.get_bucket(bucket).multiparts.values())

    actions = {action.__name__: action for action in (create, put, objects, delete, unfinished_uploads)}
    answer = server.server_port
    with contextlib.suppress(EOFError):
        while True:
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.flush()
            action, arguments = pickle.load(sys.stdin.buffer)
            answer = actions[action](*arguments)


if __name__ == "__main__":
    _serve()
