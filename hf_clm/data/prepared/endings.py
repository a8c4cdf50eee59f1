"""Rows of ids get an end-of-text token under `packing: true`, and none otherwise. A corpus must serve both.

It stores them with the token, and marks where that was added.
"""

import dataclasses
from dataclasses import dataclass, field

import numpy as np

from hf_clm.data.reading.row_size import out_of_memory_named
from hf_clm.data.reading.rows import Chunk, parsed_chunk
from hf_clm.data.store.documents import Documents
from hf_clm.data.store.encoder import Encoder
from hf_clm.data.store.tally import Tally


@dataclass
class EndedDocuments(Documents):
    """The next two arrays describe each document as its row gave it. They hold 0 where that predicts nothing."""

    given_lengths: np.ndarray = field(kw_only=True)
    given_checksums: np.ndarray = field(kw_only=True)


@dataclass
class EndingEncoder(Encoder):
    def encode(self, chunk: Chunk, label: str) -> tuple[Documents, Tally]:
        with out_of_memory_named(label):
            rows = chunk.parse()
        copy_of_rows = dataclasses.replace(rows, bad=list(rows.bad))  # Encoding adds to the bad rows.
        without_end = dataclasses.replace(self, end_ids_with=None)
        given, given_tally = Encoder.encode(without_end, parsed_chunk(copy_of_rows, chunk.end), label)
        ended, tally = super().encode(parsed_chunk(rows, chunk.end), label)
        if tally.largest_id == self.end_ids_with:  # It must fit the vocabulary only of a run that packs.
            tally.largest_id = given_tally.largest_id
            tally.largest_id_at = given_tally.largest_id_at

        assert ended.numbers is not None and given.numbers is not None
        is_given = np.isin(ended.numbers.values, given.numbers.values)
        given_lengths = np.zeros_like(ended.lengths)
        given_lengths[is_given] = given.lengths
        given_checksums = np.zeros_like(ended.checksums)
        given_checksums[is_given] = given.checksums
        return EndedDocuments(**vars(ended), given_lengths=given_lengths, given_checksums=given_checksums), tally
