"""A damaged token store is made again or named, and never trained on."""

import json
import os
import pickle
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
from transformers import TrainerCallback

import hf_clm
from hf_clm.cli import main
from hf_clm.data.collator import ClmCollator
from hf_clm.data.sampling.loader import StepLoader, Workers
from hf_clm.data.sampling.order import StepOrder
from hf_clm.data.sampling.packing import Packing
from hf_clm.data.sampling.samples import Mixture, Samples
from hf_clm.data.store import filling, part_format, token_store, verifier
from hf_clm.data.store.encoder import Encoder
from hf_clm.errors import RunError, UserError
from tests import support
from tests.data.loading import documents, documents_of, load
from tests.support import id_rows, write_jsonl

LABELLED = [{"input_ids": row, "labels": [-100, *row[1:]]} for row in id_rows(3, 3, 5)]


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(verifier, "_PAUSE_SECONDS_PER_PART", 0)
    monkeypatch.setattr("hf_clm.system.disk.sync", lambda path: None)


@pytest.fixture
def large(monkeypatch):
    """A store of many pages, which is too large to verify when it is opened."""
    monkeypatch.setattr(token_store, "_BYTES_VERIFIED_WHEN_OPENED", 0)
    monkeypatch.setattr(part_format, "PAGE_BYTES", 64)
    return write_jsonl("a.jsonl", id_rows(200))


def only(pattern):
    (path,) = Path("cache").rglob(pattern)
    return path


def change_token(path, row):
    """In place, and with the file's times put back."""
    before = path.stat()
    offset = path.read_bytes().index(np.array(row, np.uint16).tobytes())
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(bytes([(row[0] + 1) % support.VOCABULARY]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def with_bit_flipped(content, offset):
    changed = bytearray(content)
    changed[offset] ^= 1
    return changed


def samples_of(path, block_size, packed):
    corpus, _ = load(path)
    return Samples(corpus, Packing(block_size, packed))


def order_of(samples):
    return StepOrder(samples, global_batch=4, seed=0)


def loader(samples, workers=0):
    return StepLoader(samples, order_of(samples), ClmCollator(), 2, 2, workers=Workers(workers))


@pytest.mark.parametrize("pages", [True, False], ids=["with page checksums", "as first released"])
@pytest.mark.parametrize("pattern", ["part-*.arrow", "part-*.json"])
def test_no_changed_byte_reaches_the_documents(pattern, pages):
    rows = write_jsonl("a.jsonl", LABELLED)
    load(rows)
    if not pages:
        index = json.loads(only("part-*.json").read_text())
        only("part-*.json").write_text(json.dumps(support.without(index, "pages", "checksum")))
    sound = {path: path.read_bytes() for path in Path("cache").rglob("part-*")}
    target = only(pattern)
    for at in range(0, len(sound[target]), 19):
        for path in list(Path("cache").rglob("part-*")):
            path.unlink()
        for path, content in sound.items():
            path.write_bytes(with_bit_flipped(content, at) if path == target else content)
        corpus, tally = load(rows)
        assert documents_of(corpus) == [row["input_ids"] for row in LABELLED], at
        assert corpus.read(0, corpus.tokens)[1].tolist() == [label for row in LABELLED for label in row["labels"]], at
        assert (tally.documents, tally.tokens) == (3, corpus.tokens), at


@pytest.mark.parametrize("pattern", ["part-*.arrow", "part-*.json", "store.json", "digests/*.txt"])
@pytest.mark.parametrize("content", [None, b"", b"[]", b'{"a": 1}', b"\xff\xfe"])
def test_any_file_of_a_store_may_be_lost_or_replaced(pattern, content, capsys, monkeypatch):
    rows = write_jsonl("a.jsonl", id_rows(9))
    monkeypatch.setattr("time.time", lambda: 1e12)  # The file is then old enough for its digest to be remembered.
    load(rows)
    path = only(pattern)
    if content is None:
        path.unlink()
    else:
        path.write_bytes(content)
    assert documents(rows) == id_rows(9)
    if pattern == "part-*.arrow":
        assert f"{path} is damaged" in capsys.readouterr().err


def test_only_the_damaged_part_is_tokenized_again(monkeypatch):
    monkeypatch.setattr(filling, "_PART_TOKENS", 0)
    for number in range(3):
        write_jsonl(f"data/{number}.jsonl", id_rows(5, seed=number))
    wanted = documents("data")
    first, second, third = sorted(Path("cache").rglob("*.arrow"))
    change_token(second, id_rows(5, seed=1)[2])
    assert documents("data") == wanted
    assert first.exists() and third.exists() and len(list(Path("cache").rglob("*.arrow"))) == 3


def test_a_store_that_cannot_be_mended_is_named(monkeypatch):
    def read_only(path):
        raise OSError(30, "Read-only file system")

    load(write_jsonl("a.jsonl", id_rows(9)))
    change_token(only("*.arrow"), id_rows(9)[4])
    monkeypatch.setattr(token_store, "remove_part", read_only)
    with pytest.raises(UserError, match=rf"{only('*.arrow')} is damaged.*Read-only.*cache_dir"):
        load("a.jsonl")


def test_a_large_store_gives_the_same_batches(large):
    samples = samples_of(large, block_size=16, packed=True)
    assert not samples.verified
    full_blocks = len(samples) - 1
    blocks = np.concatenate(id_rows(200))[: full_blocks * 16].reshape(-1, 16).tolist()
    samples = Samples(samples.corpus, samples.packing, limit=full_blocks)
    order = order_of(samples)
    found = [row for batch in loader(samples) for row in batch["input_ids"].tolist()]
    assert found == [blocks[index] for index in order.between(0, 0, order.samples)]


@pytest.mark.parametrize("reader", ["thread", "worker", "copy", "mixture", "held out"])
def test_damage_in_a_large_store_is_named_when_it_is_read(reader, large):
    load(large)
    path = only("*.arrow")
    change_token(path, id_rows(200)[100])
    samples = samples_of(large, block_size=16, packed=False)
    read = {
        "thread": lambda: list(loader(samples)),
        "worker": lambda: list(loader(samples, workers=1)),
        "copy": lambda: list(loader(pickle.loads(pickle.dumps(samples)))),
        "mixture": lambda: list(loader(Mixture([samples, samples]))),
        "held out": lambda: [documents_of(side) for side in samples.corpus.hold_out(50)],
    }
    with pytest.raises(RunError, match=rf"^the token store's {path} is damaged: its bytes [^\n]*$"):
        read[reader]()
    assert documents(large) == id_rows(200)


def test_a_part_cut_short_while_it_is_open_is_named():
    samples = samples_of(write_jsonl("a.jsonl", id_rows(2000)), block_size=16, packed=True)
    os.truncate(only("*.arrow"), 100)
    with pytest.raises(RunError, match="it has 100 bytes"):
        samples[len(samples) - 1]


def test_a_part_that_is_touched_or_removed_while_it_is_open_still_serves():
    samples = samples_of(write_jsonl("a.jsonl", id_rows(9)), block_size=64, packed=False)
    for change in (Path.touch, Path.unlink):
        change(only("*.arrow"))
        assert [samples[at]["input_ids"].tolist() for at in range(9)] == id_rows(9)


def test_every_reader_of_a_part_notices_its_damage():
    rows = write_jsonl("a.jsonl", id_rows(9))
    first, second, third = (samples_of(rows, block_size=64, packed=False) for _ in range(3))
    change_token(only("*.arrow"), id_rows(9)[4])
    for samples in (first, second):
        with pytest.raises(RunError, match="is damaged"):
            samples[0]
    load(rows)  # This removes the part.
    with pytest.raises(RunError, match="is damaged"):
        third[0]
    assert documents(rows) == id_rows(9)


def test_damage_in_mid_run_stops_it_and_the_same_command_continues(settings):
    class Damage(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 5:
                change_token(only("*.arrow"), id_rows(50)[20])

    settings = {**support.without(settings, "validation_file"), "cache_dir": "cache", "save_steps": 2}
    hf_clm.train(settings, output_dir="undisturbed")
    with pytest.raises(RunError, match=r"is damaged.*Run the same command again"):
        hf_clm.train(settings, callbacks=[Damage()])
    hf_clm.train(settings)
    assert support.distance("out", "undisturbed") == 0


def test_a_damaged_trained_tokenizer_is_trained_again(text_settings, capsys):
    scratch = {"model_type": "gpt2", "train_tokenizer_vocab_size": 280, "cache_dir": "cache"}
    Path("run.json").write_text(json.dumps({**support.without(text_settings, "model_name_or_path"), **scratch}))
    assert main(["prepare", "run.json"]) == 0
    path = only("tokenizers/*.json")
    sound = path.read_text()
    path.write_text(sound.replace('"add_prefix_space":false', '"add_prefix_space":true'))
    assert main(["prepare", "run.json"]) == 0
    assert path.read_text() == sound and "is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["prepare", "train"])
@pytest.mark.parametrize("cache", ["rows.jsonl", "rows.jsonl/below", "dangling"])
def test_a_cache_dir_that_is_no_folder(command, cache, settings, capsys, monkeypatch):
    Path("dangling").symlink_to("nowhere")
    Path("run.json").write_text(json.dumps(settings))
    monkeypatch.setattr(Encoder, "encode", None)
    assert main([command, "run.json", "--cache_dir", cache]) == 2
    assert "is not a folder. Set cache_dir" in capsys.readouterr().err


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_cache_dir_that_cannot_be_written(settings, capsys):
    Path("cache").mkdir(mode=0o500)
    Path("run.json").write_text(json.dumps(settings))
    assert main(["prepare", "run.json", "--cache_dir", "cache"]) == 2
    assert "Permission denied. Set cache_dir" in capsys.readouterr().err


@pytest.mark.parametrize("room", [0, 1000])
def test_a_full_disk_under_the_cache(room, settings, capsys):
    Path("run.json").write_text(json.dumps(settings))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        status = main(["prepare", "run.json", "--cache_dir", "cache"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert status == 1 and "File too large. Free space, or set cache_dir." in capsys.readouterr().err
    assert not list(Path("cache").rglob("_*"))
    assert main(["prepare", "run.json", "--cache_dir", "cache"]) == 0
