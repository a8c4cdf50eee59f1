"""What each rank runs for test_shared_tokenizing.py. It writes what it has seen to a file."""

import contextlib
import itertools
import json
import os
import sys
import threading
from pathlib import Path

import torch.distributed as dist

from hf_clm.data.reading.inputs import object_input
from hf_clm.data.sampling.packing import Packing
from hf_clm.data.sampling.pooled_source import source_class
from hf_clm.data.sampling.stream import Stream
from hf_clm.data.store.encoder import Encoder
from hf_clm.system import ranks
from tests import support
from tests.data.loading import opened

PACKED = Packing(16, packed=True, isolate_documents=True)
WHOLE = Packing(64, packed=False, whole=True, too_long="truncate")


@contextlib.contextmanager
def counting_rows():
    """Yields a list that gets the number of each row that this process tokenizes."""
    numbers = []
    encode = Encoder.encode

    def counting(self, chunk, label):
        documents, tally = encode(self, chunk, label)
        numbers.extend(documents.numbers.values.tolist())
        return documents, tally

    Encoder.encode = counting
    try:
        yield numbers
    finally:
        Encoder.encode = encode


def source_of(path, packing=PACKED, rows=None, limit=None, **options):
    inputs, encoder = opened(path, chunk_bytes=1500, **options)
    return source_class(packing)(inputs if rows is None else [object_input(rows, "rows")], encoder, packing, limit)


def stream_of(*sources):
    return Stream(sources, weights=range(1, len(sources) + 1), window=50, seed=1)


class Once:
    def __init__(self, rows):
        self.rows = iter(rows)

    def __iter__(self):
        return self.rows


class Odd(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def failing(error):
    yield from ({"text": text} for text in support.texts(1100))
    raise error


def rows_that_do_not_pickle():
    class Text(str):
        pass

    return [{"text": Text(text)} for text in support.texts(30)]


STREAMS = {
    "text": lambda: stream_of(source_of("text.jsonl")),
    "mixture": lambda: stream_of(
        source_of("text.parquet", WHOLE),
        source_of("ids.parquet"),
        source_of("text.csv", limit=40),
        source_of("notes.txt", text_split="line"),
        source_of("chats.jsonl", WHOLE),
        source_of("bad.jsonl", skip_bad_rows=True),
    ),
    "objects": lambda: stream_of(source_of("text.jsonl", rows=rows_that_do_not_pickle())),
    "bad row": lambda: stream_of(source_of("bad.jsonl")),
    "once": lambda: stream_of(source_of("text.jsonl", rows=Once({"text": text} for text in support.texts(40)))),
    "users error": lambda: stream_of(source_of("text.jsonl", rows=Once(failing(KeyError("mine"))))),
    "odd error": lambda: stream_of(source_of("text.jsonl", rows=Once(failing(Odd(1, 2))))),
}


def read(name, count, *, done=0, position=None, shared):
    """All that a run takes from a stream: the samples, the cursor, the accounts and any error."""
    stream = STREAMS[name]()
    if position:
        stream.restore(position)
    seen = {"samples": []}
    with contextlib.closing(stream.starting_at(done, with_other_ranks=shared)) as samples:
        try:
            for sample in itertools.islice(samples, count):
                seen["samples"].append([sample.source, sample.spans.tolist(), *(a.tolist() for a in sample.values())])
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}
    seen["position"] = stream.position(done + count)
    seen["accounts"] = [[tally.to_json() for tally in stream.tallies()], stream.cuts()]
    return json.loads(json.dumps(seen))


def wait_for_readers():
    for thread in threading.enumerate():
        if thread.name.startswith(("hf-clm-stream", "hf-clm-encode")):
            thread.join(60)
            assert not thread.is_alive()


def read_all():
    seen = {}
    with counting_rows() as seen["rows"]:
        seen["text"] = read("text", 1000, shared=True)
        wait_for_readers()
    with counting_rows() as seen["rows on resume"]:
        seen["resumed"] = read("text", 30, done=1000, position=seen["text"]["position"], shared=True)
        wait_for_readers()
    for name in [name for name in STREAMS if name != "text"]:
        seen[name] = read(name, 10**6 if "error" in name else 600, shared=True)
    wait_for_readers()
    return seen


def lose_the_reader():
    def rows():
        yield from ({"text": text} for text in support.texts(3000))
        os._exit(0)

    STREAMS["lost"] = lambda: stream_of(source_of("text.jsonl", rows=Once(rows())))
    return read("lost", 10**6, shared=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    task = json.loads(Path(sys.argv[1]).read_text())["task"]
    Path(f"rank-{ranks.rank()}.json").write_text(json.dumps(globals()[task]()))
