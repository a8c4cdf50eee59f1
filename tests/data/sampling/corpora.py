"""Small corpora in which every token can be traced."""

import itertools
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

from hf_clm.data.sampling import epochs, order
from hf_clm.data.sampling.branching import continuing
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.store import array_builder, arrays
from hf_clm.data.store.documents import Documents

DOCUMENT_LENGTHS = st.lists(st.integers(2, 30), min_size=1, max_size=30)
_DOCUMENTS_PER_BATCH = 4


def numbered(lengths):
    """Documents in which no token occurs twice, and none is 0."""
    tokens = itertools.count(1)
    return [list(itertools.islice(tokens, length)) for length in lengths]


def corpus_of(documents):
    batches = []
    for start in range(0, len(documents), _DOCUMENTS_PER_BATCH):
        group = documents[start : start + _DOCUMENTS_PER_BATCH]
        lengths = np.array([len(document) for document in group])
        batch = Documents(ids=np.concatenate(group), lengths=lengths, continues=np.zeros(len(group), bool))
        batches.append(batch.with_checksums())
    return Corpus.of_batches(batches)


def with_cache(corpus):
    """Its large arrays are mapped, from the working folder."""
    corpus.arrays = arrays.Arrays(Path("cache"), corpus.digest())
    return corpus


def map_everything(patch, chunk=1 << 17):
    patch.setattr(array_builder, "_CHUNK_ITEMS", chunk)
    patch.setattr(array_builder, "_LARGEST_SCRATCH_IN_HEAP", 0)
    patch.setattr(arrays, "_MOST_ITEMS_IN_HEAP", 0)
    patch.setattr(epochs, "_LARGEST_ORDER_IN_HEAP", 0)


def compute_orders_above(patch, samples):
    for module in (order, continuing):
        patch.setattr(module, "MOST_SAMPLES_DRAWN", samples)
