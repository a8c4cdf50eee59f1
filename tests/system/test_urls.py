"""URLs below the readers of rows, on moto's S3 server and on mocks of the other two services."""

import itertools
import multiprocessing
import pickle
import random
import subprocess
import sys
import threading
import traceback
import zlib
from pathlib import Path

import psutil
import pytest

from hf_clm.errors import UserError
from hf_clm.system import byte_ranges, urls
from hf_clm.system.byte_ranges import ByteRanges
from hf_clm.system.remote import blocks, failures, listings
from tests import mock_storage
from tests.object_storage import ACCESS_KEY, SECRET_KEY

pytest_plugins = ["tests.object_storage", "tests.mock_storage"]

MIB = 2**20
CONTENT = random.Random(0).randbytes(12 * MIB + 5)


def begin(cache_bytes=100 * MIB, **more):
    urls.begin_job(urls.Access(cache=Path("cache").absolute(), cache_bytes=cache_bytes, **more))


def stored(server, content=CONTENT, key="data/file.bin"):
    server.put({key: content})
    return urls.data_path(f"{server.url}/{key}")


def received(s3):
    return sum(request.received for request in s3.proxy.requests if request.range)


def cache_size():
    return sum(file.stat().st_blocks * 512 for file in Path("cache").glob("remote-v1/*/[0-9]*/*"))


def told(error):
    return "".join(traceback.format_exception(error.value))


@pytest.fixture(autouse=True)
def _job(monkeypatch):
    monkeypatch.setattr(failures, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(failures, "PATIENCE_SECONDS", 30)
    monkeypatch.setattr(failures, "_last_warning", {})
    begin()
    yield
    blocks.wait_for_hints()
    urls.begin_job(urls.Access())


@pytest.fixture(params=["s3", "gcs", "hub"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.mark.slow_after_first
def test_globs_match_as_on_disk(server):
    names = ["a.txt", "a-b/c.txt", "a/b.txt", "a/.hidden.txt", "a/.git/x.txt", "a/deep/er/d.csv", "B.txt", "é #1.txt"]
    server.put({f"data/{name}": name.encode() for name in names} | {"database/other.txt": b"x"})
    for name in names:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text(name)
    patterns = [
        "data/a*",
        "data/*",
        "data/**",
        "data/**/*.txt",
        "data/*/?.txt",
        "data/[aB].txt",
        "data/a/.*",
        "data/z*",
    ]
    for pattern in [*patterns, "data/*/deep", "data/**/er/*", "data/none/*", "data/*.txt", "data/*b"]:
        listings.replace(listings.Listings())
        remote = urls.matches(urls.data_path(f"{server.url}/{pattern}"))
        local = urls.matches(Path(pattern))
        assert [str(path) for path in remote] == [f"{server.url}/{path}" for path in local], pattern
        assert [path.is_dir() for path in remote] == [path.is_dir() for path in local], pattern
    assert urls.data_path(f"{server.url}/data/é #1.txt").read_text("utf-8") == "é #1.txt"
    assert not urls.data_path(f"{server.url}/missing.txt").exists()


@pytest.mark.slow_after_first
def test_a_stream_seeks_and_reads_as_a_file_does(server):
    content = CONTENT[: 3 * MIB + 5]
    draw = random.Random(0)
    with stored(server, content).open("rb") as stream:
        for _ in range(30):
            start, size = draw.randrange(len(content) + 10), draw.choice([1, 70_000, MIB])
            stream.seek(start)
            assert stream.read(size) == content[start : start + size]
        stream.seek(-3, 2)
        assert stream.read() == content[-3:]
    begin()
    assert stored(server, b"", key="empty").read_bytes() == b""


def test_empty_objects_that_mark_folders_are_not_files(s3):
    s3.put({"data": b"", "data/": b"", "data/part": b"", "data/part/": b"", "data/part/a.txt": b"a"})
    folder = urls.data_path(f"{s3.url}/data/")
    assert folder.is_dir() and not folder.is_file()
    assert [(path.name, path.is_file()) for path in folder.iterdir()] == [("part", False)]
    assert [path.name for path in (folder / "part").iterdir()] == ["a.txt"]


@pytest.mark.slow
def test_listings_go_past_1000_keys_and_spare_a_request_for_each_file(s3, gcs):
    objects = {f"data/{number % 3}/{number:04}.txt": b"x" for number in range(1200)}
    for server in (s3, gcs):
        server.put(objects)
        found = urls.matches(urls.data_path(f"{server.url}/data/*/*.txt"))
        assert [str(path) for path in found] == [f"{server.url}/{key}" for key in sorted(objects)]
        assert sum(map(urls.size_of, found)) == 1200
    assert len(s3.proxy.requests) == len(gcs.requests) == 2

    begin()
    named = [f"{s3.url}/{key}" for key in objects]
    listings.current().look_ahead(named)
    assert all(urls.data_path(url).is_file() for url in named)
    assert len(s3.proxy.requests) == 2 + 3


def test_a_glob_lists_no_more_of_a_bucket_than_it_may_match(s3):
    s3.put({"train-0.txt": b"x", "other/a.txt": b"x"})
    for pattern in ("*.txt", "train-*"):
        begin()
        assert [path.name for path in urls.matches(urls.data_path(f"{s3.url}/{pattern}"))] == ["train-0.txt"]
        assert not urls.data_path(f"{s3.url}/other/a.txt").is_listed_file()


def test_an_unchanged_file_is_downloaded_once_and_a_changed_one_again(s3):
    assert stored(s3).read_bytes() == CONTENT
    begin()
    assert stored(s3).read_bytes() == CONTENT
    assert received(s3) == len(CONTENT)
    begin()
    assert stored(s3, CONTENT[::-1]).read_bytes() == CONTENT[::-1]


def test_reading_in_order_fetches_ahead_and_a_range_costs_little_more_than_itself(s3):
    with stored(s3).open("rb") as stream:
        stream.read(100)
        assert received(s3) == blocks.LARGE_BLOCK_BYTES
        stream.seek(2 * MIB)
        for _ in range(5 * 16):
            stream.read(MIB // 16)
    blocks.wait_for_hints()
    assert 7 * MIB < received(s3) - blocks.LARGE_BLOCK_BYTES <= 8 * MIB


@pytest.mark.slow_after_first
def test_a_file_that_changes_while_it_is_read_is_never_mixed(server):
    with stored(server, CONTENT[:MIB]).open("rb") as stream:
        start = stream.read(10)
        stored(server, CONTENT[MIB : 2 * MIB])
        if isinstance(server, mock_storage.Hub):  # The branch has moved, and the commit is still there.
            assert start + stream.read() == CONTENT[:MIB]
        else:
            with pytest.raises(urls.Changed, match=r"file\.bin was changed or removed while it was being read"):
                stream.read()


def test_samples_of_a_corpus_larger_than_the_cache_are_fetched_ahead_in_small_blocks(s3):
    begin(cache_bytes=2 * MIB)
    reader = ByteRanges([stored(s3)])
    starts = random.Random(0).sample(range(len(CONTENT) - 2048), 40)
    together = threading.Barrier(4)
    turns = itertools.count()

    def hold_the_first_four(request):
        if next(turns) < 4:
            together.wait(20)

    s3.proxy.before = hold_the_first_four
    reader.fetch_ahead([0] * 40, starts, [start + 2048 for start in starts])
    blocks.wait_for_hints()
    assert not together.broken
    s3.proxy.down = True
    assert all(reader.read(0, start, start + 2048).tobytes() == CONTENT[start : start + 2048] for start in starts)
    assert received(s3) < 6 * 40 * 2048


def test_the_blocks_are_large_only_while_all_of_a_jobs_corpora_fit(s3):
    begin(cache_bytes=4 * MIB)
    first = ByteRanges([stored(s3, CONTENT[: 2 * MIB])])
    first.read(0, 0, 10)
    ByteRanges([stored(s3, CONTENT[: 2 * MIB], key="second")])
    pickle.loads(pickle.dumps(first)).read(0, MIB, MIB + 10)
    assert received(s3) == blocks.LARGE_BLOCK_BYTES + blocks.SMALL_BLOCK_BYTES


def read_and_compare(reader, start, end):
    assert reader.read(0, start, end).tobytes() == CONTENT[start:end]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_share_the_cache_and_need_no_listing(s3, method):
    reader = ByteRanges([stored(s3)])
    reader.fetch_ahead([0], [0], [10])  # The parent has a client and threads.
    blocks.wait_for_hints()
    context = multiprocessing.get_context(method)
    check = "import zlib; assert zlib.crc32(reader.read(0, 0, 4 << 20)) == wanted"
    names = {"reader": reader, "wanted": zlib.crc32(CONTENT[: 4 * MIB])}
    workers = [context.Process(target=exec, args=(check, names)) for _ in range(3 if method == "fork" else 1)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(100)
    assert [worker.exitcode for worker in workers] == [0] * len(workers)
    read_and_compare(reader, 0, 4 * MIB)
    assert received(s3) == 4 * MIB and s3.proxy.count("HEAD") == 1


def test_a_file_larger_than_the_cache_is_downloaded_once_within_the_bound(s3):
    begin(cache_bytes=5 * MIB)
    with stored(s3).open("rb") as stream:
        for start in range(0, len(CONTENT), MIB):
            assert stream.read(MIB) == CONTENT[start : start + MIB]
            assert cache_size() <= 5 * MIB
    assert cache_size() > 2 * MIB and received(s3) == len(CONTENT)


def test_a_cache_that_cannot_be_written_is_done_without(s3, capsys):
    Path("cache").write_text("")
    assert stored(s3).read_bytes() == CONTENT
    assert capsys.readouterr().out.count("cannot write the remote cache") == 1


def test_a_whole_copy_is_made_once(s3):
    copy = byte_ranges.local_copy(stored(s3))
    assert copy.read_bytes() == CONTENT
    assert byte_ranges.local_copy(stored(s3)) == copy and received(s3) == len(CONTENT)


def test_many_headers_cost_a_small_block_each(s3):
    paths = [stored(s3, CONTENT[number : number + 100_000], key=str(number)) for number in range(5)]
    assert [byte_ranges.read_few(path, 0, 4) for path in paths] == [CONTENT[n : n + 4] for n in range(5)]
    assert received(s3) == 5 * blocks.SMALL_BLOCK_BYTES


def test_local_files_are_mapped_without_descriptors_and_few_at_a_time(monkeypatch):
    process = psutil.Process()
    monkeypatch.setattr(byte_ranges, "MOST_MAPS", 10)
    monkeypatch.setattr(byte_ranges, "_maps", type(byte_ranges._maps)())
    paths = [Path(f"{number}.mapped") for number in range(50)]
    for number, path in enumerate(paths):
        path.write_bytes(bytes(range(number)))
    reader = ByteRanges(paths)
    descriptors = process.num_fds()
    assert [reader.read(number, 1, 4).tolist() for number in range(50)] == [list(range(n))[1:4] for n in range(50)]
    assert process.num_fds() <= descriptors
    assert sum(mapping.path.endswith(".mapped") for mapping in process.memory_maps()) == 10
    del reader
    assert not any(mapping.path.endswith(".mapped") for mapping in process.memory_maps())


def test_dropped_connections_and_a_busy_server_are_retried_with_one_line(s3, capsys):
    s3.put({"data/file.bin": CONTENT})
    s3.proxy.drop_every = 2
    s3.proxy.before = lambda request: {1: 503, 5: 500}.get(len(s3.proxy.requests))
    (path,) = urls.data_path(f"{s3.url}/data").iterdir()
    assert path.read_bytes() == CONTENT
    assert capsys.readouterr().err.count("Trying again") == 1


@pytest.mark.slow
@pytest.mark.parametrize("server", ["gcs", "hub"], indirect=True)
def test_a_body_that_is_cut_short_is_fetched_again(server):
    server.bodies_to_cut = 1
    assert stored(server, CONTENT[:1000]).read_bytes() == CONTENT[:1000]
    assert server.bodies_to_cut == 0


def test_a_server_that_is_away_is_waited_for_but_not_for_ever(s3, monkeypatch):
    path = stored(s3, b"content")
    s3.proxy.down = True
    waits = []

    def wait(seconds):
        waits.append(seconds)
        s3.proxy.down = len(waits) < 4

    with monkeypatch.context() as patch:
        patch.setattr(failures, "time", type("Time", (), {"sleep": wait, "monotonic": lambda: 0}))
        assert path.read_bytes() == b"content"
    assert len(waits) == 4 and waits[3] > 2 * waits[0]

    s3.proxy.down = True
    monkeypatch.setattr(failures, "PATIENCE_SECONDS", 0.01)
    with pytest.raises(urls.Unreachable, match=r"other has not answered .* Check the connection"):
        (path.parent / "other").exists()


def test_refused_and_missing_credentials_fail_at_once_with_the_fix(s3, monkeypatch):
    url = stored(s3, b"x").url
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIAANOTHERKEY")
    with pytest.raises(UserError, match=r"file\.bin: no access .* Set AWS_ACCESS_KEY_ID") as error:
        urls.data_path(url).exists()
    assert len(s3.proxy.requests) == 1 and SECRET_KEY not in told(error) and "ANOTHERKEY" not in told(error)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(UserError, match=r"no access \(Unable to locate credentials\)\. Set AWS_ACCESS_KEY_ID"):
        urls.data_path(url).exists()


@pytest.mark.parametrize(("server", "fix"), [("gcs", "gcloud auth"), ("hub", "hf auth login")], indirect=["server"])
def test_a_refusal_names_the_fix_and_no_signature(server, fix):
    path = stored(server, b"x")
    server.refuses = True
    with pytest.raises(UserError, match=f"no access .*{fix}") as error:
        path.read_bytes()
    assert mock_storage.SIGNATURE not in told(error)


def test_a_key_that_a_server_quotes_is_not_repeated(s3):
    def fail():
        raise ValueError(f"{ACCESS_KEY} is not valid for https://user:{'pass' + 'word'}@host/x?Signature={SECRET_KEY}")

    with pytest.raises(UserError, match=r"\N{HORIZONTAL ELLIPSIS} is not valid for https://host/x\.") as error:
        urls.retrying(s3.url, fail)
    assert not any(secret in told(error) for secret in (ACCESS_KEY, SECRET_KEY, "password"))


def test_the_hub_is_read_with_the_token_at_the_revision(hub):
    hub.token = "hf_private"
    first = hub.put({"a.txt": b"first"})
    hub.put({"a.txt": b"second"})
    hub.put({"a.txt": b"converted"}, branch="refs/convert/parquet")
    with pytest.raises(UserError, match="hf auth login"):
        urls.data_path(f"{hub.url}/a.txt").exists()
    begin(token=hub.token)
    for revision, content in {"": b"second", f"@{first}": b"first", "@refs/convert/parquet": b"converted"}.items():
        (path,) = urls.data_path(hub.url + revision).iterdir()
        assert path.read_bytes() == content and hub.token not in repr(path.file)
    with pytest.raises(UserError, match="the hub has no dataset team/rows@v9"):
        urls.data_path(f"{hub.url}@v9/a.txt").exists()


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3://key:hunter2@bucket/a", "a user name, a password or a query"),
        ("s3://key:SEC/hunter2@bucket/a", "a user name, a password or a query"),
        ("hf://hunter2@datasets/a/b", "hf auth login"),
        ("gs://bucket/a?X-Goog-Signature=hunter2", "gcloud auth"),
        ("https://host/a.txt?sig=hunter2", "Use an s3://"),
        ("https://host/hunter2/a.txt", "https:// URLs are not read"),
        ("s3:///a", "names no bucket"),
        ("hf://datasets/rows", "names no repository"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused_without_its_secret(url, words):
    with pytest.raises(UserError, match=words) as error:
        urls.data_path(url)
    assert "hunter2" not in str(error.value)


def test_globs_and_revisions_are_not_taken_for_credentials():
    for url in ("s3://b/part-?/lang=en/*", "hf://datasets/a/b@v1/c", "hf://a/b@refs%2Fpr%2F1", "gs://b/12:00/me@x.txt"):
        assert urls.problem_with(url) is None


@pytest.mark.parametrize(("url", "package", "extra"), [("s3://b/a", "s3fs", "s3"), ("gs://b/a", "gcsfs", "gcs")])
def test_a_missing_extra_is_named(url, package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UserError, match=rf"pip install 'hf-clm\[{extra}\]'"):
        urls.data_path(url)


@pytest.mark.slow
def test_no_client_is_imported_until_it_is_used():
    code = (
        "import sys, hf_clm, hf_clm.config.sources, hf_clm.system.byte_ranges\n"
        "hf_clm.config.sources.train_sources(['s3://a/b', 'gs://a/b'])\n"
        "assert not {'s3fs', 'gcsfs', 'botocore'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
