"""Training data that is tokenized as it is needed.

Samples are shuffled a window at a time, so the place where a window starts is all that a checkpoint must hold.
Every rank reads the whole stream and keeps its share, so the steps are the same on any number of processes.
"""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from hf_clm.data.reading.inputs import Input
from hf_clm.data.reading.objects import Exhausted
from hf_clm.data.reading.rows import Chunk
from hf_clm.data.sampling.order import permutation
from hf_clm.data.sampling.samples import Sample, sample
from hf_clm.data.store.documents import Tally
from hf_clm.data.store.encoder import Encoder
from hf_clm.errors import UserError

Place = dict[str, Any]


@dataclass
class StreamedSource:
    inputs: Sequence[Input]
    encoder: Encoder
    block_size: int
    packed: bool
    isolate: bool = False
    limit: int | None = None

    def samples(self, place: Place | None) -> Iterator[tuple[Sample, Place]]:
        """Samples without end, each with the place after it. At the end of the data it starts again."""
        place = place or {"round": 0, "input": 0, "cursor": None, "skip": 0, "count": 0, "tally": Tally().to_json()}
        tally = Tally.from_json(place["tally"])
        ids, labels, first = np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, bool)
        begins = True
        while True:
            skip, count, fresh = place["skip"], place["count"], place["skip"] == 0 and place["cursor"] is None
            barren = fresh and place["input"] == 0
            for (number, cursor), documents, found in self.encoder.encode_all(self._chunks(place)):
                here = {**place, "input": number, "cursor": cursor, "tally": tally.to_json()}
                if place["round"] == 0:
                    tally.add(found, self.inputs[number].label)
                here["read"] = tally.to_json()
                if not len(documents.ids):
                    continue
                barren = False
                new_first = np.zeros(len(documents.ids) + 1, bool)
                new_first[np.cumsum(documents.lengths)[~documents.continues]] = True
                new_first[0], begins = begins, bool(new_first[-1])
                origin, new = skip - len(ids), slice(skip, len(documents.ids))
                ids, first = np.concatenate([ids, documents.ids[new]]), np.concatenate([first, new_first[new]])
                labels = np.concatenate(
                    [labels, (documents.ids if documents.labels is None else documents.labels)[new]]
                )
                skip, start = max(0, skip - len(documents.ids)), 0
                for end in self._cuts(first, begins):
                    if self.limit is not None and count >= self.limit:
                        break
                    starts = np.flatnonzero(first[start:end]) if self.isolate and self.packed else None
                    count += 1
                    yield (
                        sample(ids[start:end], labels[start:end], starts),
                        {**here, "skip": origin + end, "count": count},
                    )
                    start = end
                ids, labels, first = ids[start:], labels[start:], first[start:]
                if self.limit is not None and count >= self.limit:
                    ids, labels, first, begins = ids[:0], labels[:0], first[:0], True
                    break
            if barren:
                raise UserError(f"{self.inputs[0].label}: the data set is empty, or all its rows were skipped.")
            place = {**place, "round": place["round"] + 1, "input": 0, "cursor": None, "skip": 0, "count": 0}

    def first_lengths(self, count: int) -> list[int]:
        """Of the first samples, whose rows are not used up by this."""
        reading = replace(self.encoder.reading, looks_ahead=True)
        samples = replace(self, encoder=replace(self.encoder, reading=reading)).samples(None)
        return [len(row["input_ids"]) for row, _ in itertools.islice(samples, count)]

    def _chunks(self, place: Place) -> Iterator[tuple[tuple[int, Any], str, Chunk]]:
        for number in range(place["input"], len(self.inputs)):
            cursor = place["cursor"] if number == place["input"] else None
            for chunk in self.inputs[number].chunks(self.encoder.reading, cursor):
                yield (number, cursor), self.inputs[number].label, chunk
                cursor = chunk.end

    def _cuts(self, first: np.ndarray, closed: bool) -> Iterator[int]:
        """Where samples end among the pending tokens. `closed` says that the last document is whole."""
        ends = (
            []
            if self.packed
            else [*(np.flatnonzero(first[1:]) + 1).tolist(), *[len(first)] * (closed and len(first) > 0)]
        )
        start = 0
        for end in ends:
            yield from range(start + self.block_size, end, self.block_size)
            yield end
            start = end
        yield from range(start + self.block_size, len(first) + 1, self.block_size)


class Stream(IterableDataset):
    def __init__(
        self, sources: Sequence[StreamedSource], weights: Sequence[float], window: int, seed: int | None
    ) -> None:
        self.sources, self.window, self.seed = sources, window, seed
        self.typical_length = float(max(source.block_size for source in sources))
        self.shares = np.array(weights, float) / sum(weights)
        self.marks: list[Place] = [
            {"samples": 0, "window": 0, "places": [None] * len(sources), "given": [0] * len(sources)}
        ]

    def position(self, samples_done: int) -> Place:
        """What `restore` needs, to go on after so many samples without reading them again."""
        passed = [mark for mark in self.marks if mark["samples"] <= samples_done]
        return passed[-1] if passed else Stream(self.sources, self.shares.tolist(), 1, None).marks[0]

    def restore(self, position: Place) -> None:
        self.marks = [position]

    def tallies(self) -> list[Tally]:
        """The account of what has been read so far, each row counted once."""
        return [Tally.from_json(place["read"]) if place else Tally() for place in self.marks[-1]["places"]]

    def __iter__(self) -> Iterator[Sample]:
        return self.starting_at(0)

    def starting_at(self, samples_done: int) -> Iterator[Sample]:
        self.marks = [self.position(samples_done)]
        windows = self._windows(self.marks[0])
        reader = ThreadPoolExecutor(1, "hf-clm-stream")
        try:
            coming = reader.submit(next, windows)
            while True:
                samples, mark = coming.result()
                coming = reader.submit(next, windows)
                skip = max(0, samples_done - self.marks[-1]["samples"])
                self.marks = [*self.marks[-1:], mark]
                yield from samples[skip:]
        finally:
            reader.shutdown(wait=False, cancel_futures=True)

    def _windows(self, mark: Place) -> Iterator[tuple[list[Sample], Place]]:
        places, given = list(mark["places"]), list(mark["given"])
        readers = [source.samples(place) for source, place in zip(self.sources, places, strict=True)]
        waiting, exhausted = None, None
        while exhausted is None:
            held: list[list[Sample]] = [[] for _ in readers]
            turns: list[int] = []
            while len(turns) < self.window:
                turn = int(np.argmin(given / self.shares)) if len(readers) > 1 else 0
                try:
                    (drawn, place), waiting = waiting or next(readers[turn]), None
                except Exhausted as error:  # no error yet, since the run may end within this window
                    exhausted = error
                    break
                # A lone source is read through before any of it repeats.
                if len(readers) == 1 and turns and place["round"] != places[0]["round"]:
                    waiting = drawn, place
                    break
                places[turn], given[turn] = place, given[turn] + len(drawn["input_ids"])
                held[turn].append(drawn)
                turns.append(turn)
            # Each source is shuffled within its own turns, which keeps the shares even.
            orders = [iter(permutation(len(own), self.seed, mark["window"], turn)) for turn, own in enumerate(held)]
            mark = {
                "samples": mark["samples"] + len(turns),
                "window": mark["window"] + 1,
                "places": list(places),
                "given": list(given),
            }
            yield [held[turn][next(orders[turn])] for turn in turns], mark
        raise exhausted
