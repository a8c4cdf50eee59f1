"""Training data that is tokenized as it is needed.

Samples are shuffled a window at a time, so the place where a window starts is all that a checkpoint must hold.
Every rank reads the whole stream and keeps its share, so the steps are the same on any number of processes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from ..errors import UserError
from .documents import Tally
from .encoder import Encoder
from .inputs import Input
from .order import permutation
from .rows import Chunk
from .samples import Sample, sample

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
            tokens_before = tally.tokens
            for (number, cursor), documents, found in self.encoder.encode_all(self._chunks(place)):
                here = {**place, "input": number, "cursor": cursor, "tally": tally.to_json()}
                tally.add(found, self.inputs[number].label)
                here["read"] = tally.to_json()
                if not len(documents.ids):
                    continue
                new_first = np.zeros(len(documents.ids) + 1, bool)
                new_first[np.cumsum(documents.lengths)[~documents.continues]] = True
                new_first[0], begins = begins, bool(new_first[-1])
                origin, new = skip - len(ids), slice(skip, len(documents.ids))
                ids, first = np.concatenate([ids, documents.ids[new]]), np.concatenate([first, new_first[new]])
                labels = np.concatenate([labels, (documents.ids if documents.labels is None else documents.labels)[new]])
                skip, start = max(0, skip - len(documents.ids)), 0
                for end in self._cuts(first, begins):
                    if self.limit is not None and count >= self.limit:
                        break
                    starts = np.flatnonzero(first[start:end]) if self.isolate and self.packed else None
                    count += 1
                    yield sample(ids[start:end], labels[start:end], starts), {**here, "skip": origin + end, "count": count}
                    start = end
                ids, labels, first = ids[start:], labels[start:], first[start:]
                if self.limit is not None and count >= self.limit:
                    ids, labels, first, begins = ids[:0], labels[:0], first[:0], True
                    break
            if fresh and place["input"] == 0 and tally.tokens == tokens_before:
                raise UserError(f"{self.inputs[0].label}: the data set is empty, or all its rows were skipped.")
            place = {**place, "round": place["round"] + 1, "input": 0, "cursor": None, "skip": 0, "count": 0}

    def _chunks(self, place: Place) -> Iterator[tuple[tuple[int, Any], str, Chunk]]:
        for number in range(place["input"], len(self.inputs)):
            cursor = place["cursor"] if number == place["input"] else None
            for chunk in self.inputs[number].chunks(self.encoder.reading, cursor):
                yield (number, cursor), self.inputs[number].label, chunk
                cursor = chunk.end

    def _cuts(self, first: np.ndarray, closed: bool) -> Iterator[int]:
        """Where samples end among the pending tokens. `closed` says that the last document is whole."""
        ends = [] if self.packed else [*(np.flatnonzero(first[1:]) + 1).tolist(), *[len(first)] * (closed and len(first) > 0)]
        start = 0
        for end in ends:
            yield from range(start + self.block_size, end, self.block_size)
            yield end
            start = end
        yield from range(start + self.block_size, len(first) + 1, self.block_size)


class Stream(IterableDataset):
    def __init__(self, sources: Sequence[StreamedSource], weights: Sequence[float], window: int, seed: int | None) -> None:
        self.sources, self.window, self.seed = sources, window, seed
        self.shares = np.array(weights, float) / sum(weights)
        self.marks: dict[int, dict[str, Any]] = {0: {"places": [None] * len(sources), "given": [0] * len(sources)}}

    def position(self, samples_done: int) -> dict[str, Any]:
        """What `restore` needs, to go on after so many samples without reading them again."""
        window = max(number for number in self.marks if number <= samples_done // self.window)
        return {"window": window, **self.marks[window]}

    def restore(self, position: dict[str, Any]) -> None:
        self.marks[position["window"]] = {key: position[key] for key in ("places", "given")}

    def tallies(self) -> list[Tally]:
        """The account of what has been read so far."""
        places = self.marks[max(self.marks)]["places"]
        return [Tally.from_json(place["read"]) if place else Tally() for place in places]

    def __iter__(self) -> Iterator[Sample]:
        return self.starting_at(0)

    def starting_at(self, samples_done: int) -> Iterator[Sample]:
        position = self.position(samples_done)
        window, places, given = position["window"], list(position["places"]), list(position["given"])
        readers = [source.samples(place) for source, place in zip(self.sources, places, strict=True)]
        while True:
            held: list[list[Sample]] = [[] for _ in readers]
            turns = []
            for _ in range(self.window):
                turn = int(np.argmin(given / self.shares)) if len(readers) > 1 else 0
                drawn, places[turn] = next(readers[turn])
                given[turn] += len(drawn["input_ids"])
                held[turn].append(drawn)
                turns.append(turn)
            self.marks[window + 1] = {"places": list(places), "given": list(given)}
            self.marks.pop(window - 4096 if window > 4096 else -1, None)
            # Each source is shuffled within its own turns, which keeps the shares even.
            orders = [iter(permutation(len(own), self.seed, window, turn)) for turn, own in enumerate(held)]
            for count, turn in enumerate(turns, window * self.window):
                drawn = held[turn][next(orders[turn])]
                if count >= samples_done:
                    yield drawn
            window += 1
