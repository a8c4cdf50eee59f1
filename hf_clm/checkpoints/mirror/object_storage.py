"""A mirror at an s3://, gs:// or hf:// URL."""

import contextlib
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from hf_clm.checkpoints.mirror.storage import SCRATCH, Storage
from hf_clm.system import urls
from hf_clm.system.types import JsonObject
from hf_clm.system.urls import Refused, Unreachable

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

Item = TypeVar("Item")
Result = TypeVar("Result")

PART_BYTES = 2**25
RETRY_WAITS = (0.05, 0.2, 1.0, 3.0, 10.0)  # Seconds. A request that fails once more shows an outage.
_PARTS_AT_ONCE = 4
_MOST_PARTS = 10_000  # S3's limit


class Objects(Storage):
    @property
    def _client(self) -> "AbstractFileSystem":
        return urls.filesystem(self.location)

    def below(self, name: str) -> "Objects":
        return type(self)(self.at(name))

    def names(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            paths = self._request(lambda: self._client.ls(self.location, detail=False))
            return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)
        return []

    def sizes(self) -> dict[str, int]:
        found: dict[str, JsonObject] = {}
        with contextlib.suppress(FileNotFoundError):
            found = self._request(lambda: self._client.find(self.location, detail=True))
        prefix = self.location.partition("://")[2] + "/"
        return {path.removeprefix(prefix): file["size"] for path, file in found.items() if path.startswith(prefix)}

    def read_bytes(self, key: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return self._request(lambda: self._client.cat_file(self.at(key)))
        return None

    def read(self, key: str, size: int) -> Iterator[bytes]:
        """A run waits for these bytes, so it is as patient as for its data."""
        url = self.at(key)

        def read_part(start: int) -> bytes:
            request = partial(self._client.cat_file, url, start=start, end=min(size, start + PART_BYTES))
            with contextlib.suppress(Unreachable):
                return self._request(request)
            return urls.retrying(url, request)

        with contextlib.suppress(FileNotFoundError):
            yield from _in_parallel(read_part, range(0, size, PART_BYTES))

    def write(self, key: str, chunks: Iterable[bytes], size: int) -> None:
        if size > PART_BYTES:
            self._write_in_parts(key, chunks, size)
        else:
            content = b"".join(chunks)
            self._change(lambda: self._client.pipe_file(self.at(key), content))

    def _write_in_parts(self, key: str, chunks: Iterable[bytes], size: int) -> None:
        """These clients repeat a part by themselves, and a call of `write` cannot be repeated."""
        file = self._change(lambda: self._client.open(self.at(key), "wb", block_size=PART_BYTES))
        try:
            for chunk in chunks:
                urls.retrying(self.location, partial(file.write, chunk), patience=0)
            urls.retrying(self.location, file.close, patience=0)
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()
            file.closed = True  # fsspec would close it when it is freed, and so publish half of it.
            raise

    def copy(self, source: str, destination: str) -> None:
        self._change(lambda: self._client.cp_file(self.at(source), self.at(destination)))

    def remove(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._request(lambda: self._client.rm_file(self.at(key)))

    def discard_unfinished_writes(self, keys: Iterable[str]) -> None:
        """These services do that by themselves."""

    def _request(self, request: Callable[[], Result]) -> Result:
        """A dropped connection is no outage, and is not mentioned."""
        for seconds in RETRY_WAITS:
            with contextlib.suppress(Unreachable):
                return urls.retrying(self.location, request, patience=0)
            time.sleep(seconds)
        return urls.retrying(self.location, request, patience=0)

    def _change(self, request: Callable[[], Result]) -> Result:
        try:
            return self._request(request)
        except FileNotFoundError:
            raise Refused(f"{self.location} cannot be written to. Check that its bucket exists.") from None


class S3Objects(Objects):
    """s3fs's files send one part at a time, and are spoiled by a part that fails."""

    def _write_in_parts(self, key: str, chunks: Iterable[bytes], size: int) -> None:
        bucket, _, path = self.at(key).removeprefix("s3://").partition("/")
        upload = self._call("create_multipart_upload", Bucket=bucket, Key=path)
        names = {"Bucket": bucket, "Key": path, "UploadId": upload["UploadId"]}

        def send(numbered_part: tuple[int, bytes]) -> JsonObject:
            number, part = numbered_part
            return {
                "PartNumber": number,
                "ETag": self._call("upload_part", PartNumber=number, Body=part, **names)["ETag"],
            }

        try:
            parts = _joined(chunks, at_least=max(PART_BYTES, math.ceil(size / _MOST_PARTS)))
            sent = list(_in_parallel(send, enumerate(parts, start=1)))
            self._call("complete_multipart_upload", MultipartUpload={"Parts": sent}, **names)
        except Exception:
            with contextlib.suppress(Exception):  # What stays is discarded later.
                self._client.call_s3("abort_multipart_upload", **names)
            raise

    def discard_unfinished_writes(self, keys: Iterable[str]) -> None:
        """S3 charges for their parts until then. An account may lack the right to do it."""
        bucket, _, prefix = self.at("").removeprefix("s3://").partition("/")
        ours = set(keys)
        with contextlib.suppress(Refused):
            for upload in self._call("list_multipart_uploads", Bucket=bucket, Prefix=prefix).get("Uploads", []):
                key = upload["Key"].removeprefix(prefix)
                if key in ours or key.startswith(f"{SCRATCH}/"):
                    self._call("abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])

    def _call(self, action: str, **parameters: object) -> JsonObject:
        return self._change(lambda: self._client.call_s3(action, **parameters))


def objects_at(url: str) -> Objects:
    return S3Objects(url) if url.startswith("s3://") else Objects(url)


def _joined(chunks: Iterable[bytes], at_least: int) -> Iterator[bytes]:
    part = bytearray()
    for chunk in chunks:
        part += chunk
        if len(part) >= at_least:
            yield bytes(part)
            part.clear()
    if part:
        yield bytes(part)


def _in_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """As `map`. Only a few items are taken ahead, which bounds the memory."""
    remaining = iter(items)
    with ThreadPoolExecutor(_PARTS_AT_ONCE, "hf-clm-mirror-part") as pool:
        running: deque[Future[Result]] = deque()
        while True:
            for item in itertools.islice(remaining, _PARTS_AT_ONCE - len(running)):
                running.append(pool.submit(function, item))
            if not running:
                return
            yield running.popleft().result()
