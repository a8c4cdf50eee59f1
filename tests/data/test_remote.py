"""Rows at URLs give what the same files on a disk give."""

import bz2
import gzip
import io
import json
import lzma
import shutil
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import TrainerCallback

import hf_clm
from hf_clm.cli import main
from hf_clm.config.settings import from_python
from hf_clm.data.reading import files
from hf_clm.data.reading.compression import zstd
from hf_clm.data.reading.inputs import FileInput
from hf_clm.data.reading.rows import Reading
from hf_clm.data.reading.splits import SplitChoice
from hf_clm.errors import UserError
from hf_clm.job.preparing import prepare_job
from hf_clm.system import console, urls
from hf_clm.system.remote import blocks, failures
from tests import support
from tests.data import loading
from tests.object_storage import ACCESS_KEY, SECRET_KEY
from tests.sweep import sweeps

pytest_plugins = ["tests.object_storage", "tests.mock_storage"]

TEXTS = support.texts(30)
ROW = b'{"text": "the cat"}\n'


@pytest.fixture(autouse=True)
def _job(monkeypatch):
    monkeypatch.setattr(failures, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(failures, "PATIENCE_SECONDS", 30)
    urls.begin_job(urls.Access(cache=Path("remote-cache").absolute(), cache_bytes=10**8))
    yield
    blocks.wait_for_hints()
    urls.begin_job(urls.Access())


def write(objects):
    for name, content in objects.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def upload(server, folder):
    server.put({str(file): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()})
    return f"{server.url}/{folder}"


def in_three_files(folder="data", seed=0):
    for number in range(3):
        rows = [{"text": text} for text in support.texts(14, seed=seed + number)]
        support.write_jsonl(f"{folder}/part-{number}.jsonl", rows)
    return folder


def table_as(write_table):
    sink = io.BytesIO()
    write_table(pa.table({"text": TEXTS}), sink)
    return sink.getvalue()


def arrow_stream(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


def arrow_file(table, sink):
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)


class Stop(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 3:
            raise InterruptedError


@pytest.fixture
def short_run(text_settings):
    settings = support.without(text_settings, "validation_file", "num_train_epochs")
    return settings | {"max_steps": 5, "save_steps": 2, "per_device_train_batch_size": 2, "cache_dir": "cache"}


@pytest.mark.slow
def test_every_format_and_compression_gives_the_same_tokens(s3):
    lines = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)
    formats = {
        "a.jsonl": lines.encode(),
        "utf16.jsonl": lines.encode("utf-16"),
        "nameless": lines.encode(),
        "a.json": json.dumps([{"text": text} for text in TEXTS]).encode(),
        "a.txt": "\n".join(TEXTS).encode(),
        "a.csv": "".join(f'"{text}"\n' for text in ["text", *TEXTS]).encode(),
        "a.parquet": table_as(lambda table, sink: pq.write_table(table, sink, row_group_size=7)),
        "stream.arrow": table_as(arrow_stream),
        "file.arrow": table_as(arrow_file),
    }
    codecs = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd.compress}
    write({f"data/{name}{suffix}": pack(data) for name, data in formats.items() for suffix, pack in codecs.items()})
    documents = loading.documents(upload(s3, "data") + "/*")
    assert len(documents) == 5 * (8 * len(TEXTS) + 1)
    assert documents == loading.documents("data/*")
    assert s3.proxy.count("GET", key="data/") == len(formats) * len(codecs)


def test_a_folder_or_a_glob_stands_for_the_same_files_in_the_same_order(s3):
    names = [
        *("plain/b.jsonl", "plain/a-b/c.jsonl", "plain/a/z.jsonl", "plain/a.jsonl", "plain/README.md", "plain/x.png"),
        *("plain/.hidden.jsonl", "plain/.git/x.jsonl", "plain/__MACOSX/x.jsonl", "plain/hf-clm/tokens-v1/store.json"),
        *("plain/corpus/hf-clm-corpus.json", "plain/corpus/ledger.json", "plain/corpus/mine.jsonl"),
        *("splits/train/0.jsonl", "splits/test/0.jsonl", "named/train_sft.jsonl", "named/train_gen.jsonl", "bare/rows"),
    ]
    write({f"data/{name}": ROW for name in names})
    datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": TEXTS})).save_to_disk("data/saved")
    write({"data/saved/train/cache-1.arrow": b"x"})
    upload(s3, "data")
    for pattern in ("plain", "plain/", "plain/*", "plain/**", "**/*.jsonl", "splits", "named", "saved", "bare", "s*"):
        choice = SplitChoice("dataset_train_split", "train_sft" if pattern == "named" else None)
        local = files.select((f"data/{pattern}",), ("train",), choice)
        remote = files.select((f"{s3.url}/data/{pattern}",), ("train",), choice)
        assert [str(file) for file in remote.files] == [f"{s3.url}/{file}" for file in local.files]
        assert remote.left_out == {f"{s3.url}/{path}": reason for path, reason in local.left_out.items()}


@pytest.mark.slow
def test_a_run_that_is_mirrored_or_copied_among_the_data_is_not_data(short_run, s3):
    url = upload(s3, in_three_files())
    hf_clm.train(short_run, train_file=url, mirror_to=f"{url}/mirror", max_steps=2)
    s3.upload("out", "data/copy")
    s3.put({"data/mirror/out/mine.jsonl": ROW})
    write(s3.objects("data/mirror"))
    assert {"data/mirror/out/metrics.jsonl", "data/copy/checkpoint-2/config.json"} <= s3.objects().keys()
    urls.begin_job(urls.Access())
    for pattern in (url, f"{url}/**", "data"):
        names = [file.name for file in files.select((pattern,), ("train",)).files]
        assert names == ["mine.jsonl", "part-0.jsonl", "part-1.jsonl", "part-2.jsonl"]


def test_a_refusal_does_not_pass_for_a_file_that_is_not_data(s3):
    s3.put({"data/first": ROW, "data/second": ROW})
    s3.proxy.before = lambda request: 403 if request.key == "data/second" else None
    with pytest.raises(UserError, match="second: no access"):
        files.select((f"{s3.url}/data",), ("train",))


def test_a_cursor_seeks_by_range(s3):
    s3.put({"large.jsonl": ROW * 400_000})
    data_input = FileInput(urls.data_path(f"{s3.url}/large.jsonl"))
    chunks = list(data_input.chunks(Reading(kind="text"), cursor=(len(ROW) * 399_990, 399_991)))
    assert list(chunks[0].parse().numbers) == list(range(399_991, 400_001))
    data_input.sampled_digest(), data_input.fingerprint({})
    assert sum(request.received for request in s3.proxy.requests) <= 2 * blocks.LARGE_BLOCK_BYTES


@pytest.mark.slow
def test_a_mixture_from_three_services_trains_to_the_same_weights(short_run, s3, gcs, hub, capfd):
    hub.token = "hf_token-that-must-never-be-shown"
    folders = [in_three_files(name, seed=3 * number) for number, name in enumerate("abc")]
    remote = [upload(server, folder) for server, folder in zip((s3, gcs, hub), folders, strict=True)]
    s3.proxy.drop_every = 3

    def train(a, b, c, **more):
        mixture = [{"path": a, "weight": 2}, {"path": f"{b}/*.jsonl", "weight": 1}, {"path": c, "weight": 1}]
        hf_clm.train(short_run, train_file=mixture, validation_file=f"{a}/part-0.jsonl", token=hub.token, **more)

    train(*folders, output_dir="local")
    train(*remote)
    assert support.distance("out", "local") == 0
    assert support.logged("out", "eval/loss") == support.logged("local", "eval/loss") != []

    written = [file.read_bytes() for folder in ("out", "cache") for file in Path(folder).rglob("*") if file.is_file()]
    everything = b"".join(written) + "".join(capfd.readouterr()).encode()
    assert s3.url.encode() in everything
    assert not any(secret.encode() in everything for secret in (ACCESS_KEY, SECRET_KEY, hub.token))


@pytest.mark.slow
def test_two_ranks_ask_once_and_a_second_start_only_lists(short_run, s3):
    settings = short_run | {"train_file": upload(s3, in_three_files()), "max_steps": 1}
    support.forked(settings, processes=2)
    assert s3.proxy.count("GET", key="part") == 3
    listing_requests = len(s3.proxy.requests) - 3
    assert listing_requests == 3  # Is it a file, is it a folder, and what is in it.

    support.write_jsonl("data/part-1.jsonl", [{"text": "the dog"}])
    upload(s3, "data")
    s3.proxy.requests.clear()
    hf_clm.train(settings, output_dir="second")
    assert [request.key for request in s3.proxy.requests if request.range] == ["data/part-1.jsonl"]
    assert len(s3.proxy.requests) == listing_requests + 1


@pytest.mark.slow
def test_a_stream_resumes_exactly_with_an_empty_cache_and_notices_a_change(short_run, s3):
    settings = short_run | {"streaming": True, "shuffle_buffer": 4, "train_file": upload(s3, in_three_files())}
    hf_clm.train(settings, train_file="data", output_dir="local")
    with pytest.raises(InterruptedError):
        hf_clm.train(settings, callbacks=[Stop()])
    shutil.rmtree("cache")

    s3.put({"data/part-2.jsonl": Path("data/part-2.jsonl").read_bytes().replace(b"cat", b"dog")})
    with pytest.raises(UserError, match="training data"):
        hf_clm.train(settings)
    upload(s3, "data")
    hf_clm.train(settings)
    assert support.distance("out", "local") == 0


@pytest.mark.slow
def test_a_resumed_run_keeps_to_its_commit_when_the_branch_has_moved(short_run, hub, capsys):
    settings = short_run | {"train_file": upload(hub, in_three_files())}
    first = hub.branches["main"]
    hf_clm.train(settings, train_file="data", output_dir="local")
    with pytest.raises(InterruptedError):
        hf_clm.train(settings, callbacks=[Stop()])
    upload(hub, in_three_files(seed=7))
    shutil.rmtree("cache")
    hf_clm.train(settings)
    assert f"keeps to {first}" in capsys.readouterr().out
    assert support.distance("out", "local") == 0


@pytest.mark.slow
def test_check_eval_inspect_and_sweep_take_urls(short_run, s3, capsys, monkeypatch):
    url = upload(s3, in_three_files())
    settings = short_run | {"train_file": url, "validation_file": f"{url}/part-0.jsonl", "max_steps": 2}
    Path("run.json").write_text(json.dumps(settings))
    assert main(["check", "run.json"]) == 0
    sweeps.sweep(settings, {"train_file": [url, f"{url}/part-[12].jsonl"]})
    assert sweeps.states() == ["finished", "finished"]
    run = str(Path("out", sweeps.trials()[0].name).absolute())
    assert main(["eval", run, "--validation_file", f"{url}/part-1.jsonl"]) == 0

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    capsys.readouterr()
    assert main(["inspect", run, "--step", "1"]) == 0
    output = capsys.readouterr()
    assert f" {url}/part-" in output.out and "edited" not in output.err
    s3.put({f"data/part-{number}.jsonl": ROW for number in range(3)})
    assert main(["inspect", run, "--step", "1"]) == 0
    assert "may have been edited" in capsys.readouterr().err


def test_what_is_missing_is_named_before_anything_is_read(short_run, s3):
    s3.put({"data/a.jsonl": ROW})
    train_file = ["s3://no-such-bucket/a", f"{s3.url}/data/b.jsonl", f"{s3.url}/data/*.csv", f"{s3.url}/data"]
    with pytest.raises(UserError, match="3 problems") as error:
        hf_clm.train(short_run, train_file=train_file)
    assert f"train_file: no such file or folder: {train_file[0]}. Check the bucket" in str(error.value)
    assert f"no file matches {train_file[2]}" in str(error.value)
    assert not any(request.range for request in s3.proxy.requests)


@pytest.mark.parametrize("key", ["output_dir", "cache_dir", "resume_from_checkpoint", "branch_from"])
def test_a_url_does_not_become_a_local_folder(short_run, key):
    with pytest.raises(UserError, match=f"{key} cannot be a URL"):
        hf_clm.train(short_run | {key: "s3://bucket/runs"})
    assert not Path("s3:").exists()


def test_the_caches_bound_is_said_to_be_idle_without_a_url(short_run, capsys):
    console.forget_notes()
    prepare_job(from_python(short_run, {"remote_cache_gb": 1}, ()))
    assert "remote_cache_gb has no effect" in capsys.readouterr().out


SIGNED = "s3://bucket/a.jsonl?X-Amz-Signature=hunter2"


@pytest.mark.parametrize(
    ("command", "more"),
    [
        (["train"], {"train_file": "s3://key:hunter2@bucket/a.jsonl"}),
        (["train"], {"train_file": [{"path": SIGNED}, {"path": SIGNED, "weight": "x"}]}),
        (["train"], {"train_file": [{"pth": SIGNED}]}),
        (["train"], {"train_file": {"path": SIGNED}}),
        (["check"], {"validation_file": {"held": [SIGNED, 7]}}),
        (["inspect", "--train_file", SIGNED], {}),
        (["sweep"], {"sweep": {"train_file": [SIGNED, SIGNED + "0"]}}),
    ],
)
def test_a_url_with_a_secret_is_refused_and_neither_shown_nor_stored(short_run, command, more, capfd):
    Path("run.json").write_text(json.dumps(short_run | more))
    assert main([command[0], "run.json", *command[1:]]) == 2
    Path("run.json").unlink()
    assert "hunter2" not in "".join(capfd.readouterr())
    assert not any(b"hunter2" in file.read_bytes() for file in Path().rglob("*") if file.is_file())
