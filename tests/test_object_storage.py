"""The server and the proxy that other tests rely on."""

import pytest
import s3fs

from tests.object_storage import forget_clients

pytest_plugins = ["tests.object_storage"]
pytestmark = pytest.mark.slow


def impatient_client():
    client = s3fs.S3FileSystem(config_kwargs={"retries": {"total_max_attempts": 1}})
    client.retries = 1
    return client


def test_requests_reach_the_bucket_and_are_counted(s3):
    s3.put({f"many/{number}": b"" for number in range(1001)})
    client = impatient_client()
    client.pipe_file(f"{s3.url}/a b", b"0123456789")
    assert s3.objects("a") == {"a b": b"0123456789"}
    assert client.cat_file(f"{s3.url}/a b", start=2, end=6) == b"2345"
    assert [(request.sent, request.received) for request in s3.proxy.requests] == [(10, 0), (0, 4)]
    assert len(client.find(f"{s3.url}/many")) == 1001


def test_the_proxy_fails_on_demand(s3, monkeypatch):
    s3.put({"file": bytes(1000)})
    client = impatient_client()
    s3.proxy.drop_every = 1
    with pytest.raises(Exception, match="payload"):
        client.cat_file(f"{s3.url}/file", start=0, end=1000)
    s3.proxy.drop_every, s3.proxy.down = 0, True
    with pytest.raises(Exception, match="closed"):
        client.cat_file(f"{s3.url}/file")
    s3.proxy.down = False
    assert client.cat_file(f"{s3.url}/file") == bytes(1000)

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")
    forget_clients()
    with pytest.raises(PermissionError):
        impatient_client().cat_file(f"{s3.url}/file")
