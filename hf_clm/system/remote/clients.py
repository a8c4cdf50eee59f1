"""fsspec's client for each service, and how each is asked for one version of a file."""

import logging
import os
import threading
from typing import TYPE_CHECKING

from hf_clm.errors import UserError
from hf_clm.system.remote import addresses, failures
from hf_clm.system.remote.access import RemoteFile
from hf_clm.system.types import JsonObject

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

CONCURRENT_REQUESTS = 32  # for each process
_GCS_TIMEOUT_SECONDS = 120
_VARIABLES_OF_CLIENTS = ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_PROFILE", "STORAGE_EMULATOR_HOST")
_PRECONDITION_FAILED = 412
_RANGE_NOT_SATISFIABLE = 416

# By process, since a client does not survive a fork. The parent's stay here: freeing one would close its connections.
_clients: dict[tuple[object, ...], "AbstractFileSystem"] = {}
_locks: dict[int, threading.Lock] = {}


def client_for(url: str, token: str | bool | None) -> "AbstractFileSystem":
    key = (os.getpid(), url.partition("://")[0], token, *map(os.environ.get, _VARIABLES_OF_CLIENTS))
    with _locks.setdefault(os.getpid(), threading.Lock()):
        if key not in _clients:
            if problem := addresses.problem_with(url):
                raise UserError(problem)
            _clients[key] = _new_client(addresses.service_of(url), token)
        return _clients[key]


def forget_clients() -> None:
    """New clients look for their credentials anew."""
    for key in [key for key in _clients if key[0] == os.getpid()]:
        del _clients[key]


def newest_commit(url: str, place: addresses.HubPlace, token: str | bool | None) -> str:
    from huggingface_hub import HfApi

    api = HfApi(token=token)
    try:
        return str(
            failures.retrying(url, lambda: api.repo_info(place.name, repo_type=place.kind, revision=place.revision)).sha
        )
    except FileNotFoundError:
        raise failures.Refused(
            f"{url}: the hub has no {place.key}. Check the name and the revision. "
            f"If it is private: {addresses.HUB.credentials_advice}"
        ) from None


def version_in(details: JsonObject) -> str:
    """From what a client's `info` or `find` says of a file."""
    for key in ("ETag", "generation", "blob_id", "xet_hash"):
        if details.get(key):
            return str(details[key]).strip('"')
    raise failures.Refused(f"the server gives no ETag for {details['name']}, so a change could not be noticed.")


def checksum_in(details: JsonObject) -> str:
    """A file that is uploaded again gets a new generation on GCS, and keeps its CRC."""
    return str(details.get("crc32c") or version_in(details))


def fetch(file: RemoteFile, start: int, end: int, patience: float | None = None) -> bytes:
    """Bytes of the very version that was listed, or an error."""
    try:
        return failures.retrying(file.url, lambda: _fetch_once(file, start, end), patience)
    except FileNotFoundError:
        raise _changed(file) from None


def _new_client(service: addresses.Service, token: str | bool | None) -> "AbstractFileSystem":
    import fsspec

    options: dict[str, object] = {"skip_instance_cache": True, "use_listings_cache": False}
    users_options = fsspec.config.apply_config(fsspec.get_filesystem_class(service.protocol), {})
    if service is addresses.HUB:
        options["token"] = token
    elif service is addresses.S3:
        ours = {"max_pool_connections": CONCURRENT_REQUESTS, "retries": {"total_max_attempts": 1}}
        options["config_kwargs"] = ours | users_options.get("config_kwargs", {})
    else:
        options["requests_timeout"] = users_options.get("requests_timeout", _GCS_TIMEOUT_SECONDS)
        logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs a traceback for each failure.
    client = fsspec.filesystem(service.protocol, **options)
    if service is addresses.S3:
        client.retries = 1  # `retrying` does that, and tells the user.
    return client


def _fetch_once(file: RemoteFile, start: int, end: int) -> bytes:
    client = client_for(file.url, file.access.token)
    service = addresses.service_of(file.url)
    try:
        if service is addresses.S3:
            from fsspec.asyn import sync

            data: bytes = sync(client.loop, _fetch_from_s3, client, file, start, end)
        elif service is addresses.GCS:
            data = client.cat_file(file.location, start=start, end=end, generation=file.version)
        else:
            with client.open(file.location, size=file.size, cache_type="none") as stream:
                stream.seek(start)
                data = stream.read(end - start)
    except Exception as error:
        if failures.statuses_of(error) & {_PRECONDITION_FAILED, _RANGE_NOT_SATISFIABLE}:
            raise _changed(file) from None
        raise
    if len(data) < end - start:
        raise failures.CutShort(f"{len(data):,} of {end - start:,} bytes came")
    if len(data) > end - start:
        raise failures.Refused(f"{file.url}: the server does not send ranges of it. Store it without Content-Encoding.")
    return data


async def _fetch_from_s3(client: "AbstractFileSystem", file: RemoteFile, start: int, end: int) -> bytes:
    """s3fs's own `cat_file` takes no ETag, and its `open` asks the server for the present one."""
    bucket, _, key = file.location.partition("/")
    await client.set_session()
    s3 = await client.get_s3(bucket)
    answer = await s3.get_object(
        Bucket=bucket, Key=key, Range=f"bytes={start}-{end - 1}", IfMatch=f'"{file.version}"', **client.req_kw
    )
    async with answer["Body"]:
        if answer["ETag"].strip('"') != file.version:  # Not every server heeds IfMatch.
            raise _changed(file)
        data: bytes = await answer["Body"].read()
        return data


def _changed(file: RemoteFile) -> failures.Changed:
    return failures.Changed(
        f"{file.url} was changed or removed while it was being read. Put it back, or start again to read it as it is."
    )
