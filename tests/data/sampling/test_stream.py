"""A stream gives the samples that the token store would, and resumes anywhere."""

import itertools
import json

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hf_clm.data.sampling.packing import Packing
from hf_clm.data.sampling.samples import Samples
from hf_clm.data.sampling.stream import Stream
from hf_clm.data.sampling.streamed_source import StreamedSource
from hf_clm.data.store.encoder import Encoder
from tests import support
from tests.data.loading import load, opened
from tests.data.sampling.corpora import DOCUMENT_LENGTHS, numbered

VOCABULARY = 10_000


def stream_of(path, packing, window, seed, chunk_bytes=60):
    inputs, encoder = opened(path, chunk_bytes=chunk_bytes, vocabulary=VOCABULARY)
    return Stream([StreamedSource(inputs, encoder, packing)], weights=[1], window=window, seed=seed)


def take(samples, count):
    """The ids and the positions of the next samples, as lists."""
    return [
        (list(sample["input_ids"]), list(sample.get("position_ids", []))) for sample in itertools.islice(samples, count)
    ]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])  # All examples share one folder.
@given(
    lengths=DOCUMENT_LENGTHS,
    block_size=st.integers(2, 20),
    packed=st.booleans(),
    window=st.integers(1, 9),
    done=st.integers(0, 60),
)
def test_a_stream_gives_the_stores_samples_and_resumes_anywhere(lengths, block_size, packed, window, done):
    documents = numbered(lengths)
    support.write_jsonl("data/a.jsonl", documents[:3])
    support.write_jsonl("data/b.jsonl", documents[3:])
    packing = Packing(block_size, packed, isolate_documents=True)
    corpus, _ = load("data", vocabulary=VOCABULARY)
    stored = Samples(corpus, packing)
    # A stream fills its last block up with the tokens of its next scan.
    comparable = len(stored) - 1 if packed else len(stored)
    assert take(stream_of("data", packing, window, seed=None), comparable) == take(stored, comparable)

    uninterrupted = stream_of("data", packing, window, seed=3)
    samples = iter(uninterrupted)
    take(samples, done)
    resumed = stream_of("data", packing, window, seed=3)
    resumed.restore(json.loads(json.dumps(uninterrupted.position(done))))
    assert take(resumed.starting_at(done), 30) == take(samples, 30)


def test_a_resumed_stream_does_not_read_from_the_start(monkeypatch):
    rows = support.write_jsonl("a.jsonl", numbered([4] * 2000))
    packing = Packing(block_size=4, packed=False)
    stopped = stream_of(rows, packing, window=10, seed=0, chunk_bytes=500)
    take(stopped, 1500)
    resumed = stream_of(rows, packing, window=10, seed=0, chunk_bytes=500)
    resumed.restore(stopped.position(1500))
    lowest_ids = []
    encode = Encoder.encode

    def recording(self, chunk, label):
        documents, tally = encode(self, chunk, label)
        lowest_ids.append(documents.ids.min())
        return documents, tally

    monkeypatch.setattr(Encoder, "encode", recording)
    take(resumed.starting_at(1500), 5)
    assert min(lowest_ids) > 4 * 1450
