"""Training data that is tokenized as it is needed: its sources are mixed and shuffled a window at a time.

So the position where a window starts is all that a checkpoint must hold.
Every rank gets the whole stream and keeps its share, so the steps are the same on any number of processes.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypedDict

import numpy as np
from torch.utils.data import IterableDataset

from hf_clm.data.reading.objects import Exhausted
from hf_clm.data.sampling.order import permutation
from hf_clm.data.sampling.packing import Sample
from hf_clm.data.sampling.shared_tokenizing import SharedTokenizing
from hf_clm.data.sampling.streamed_source import SourcePosition, StreamedSource
from hf_clm.data.sampling.stretches import Stretches
from hf_clm.data.sampling.survey import Cuts
from hf_clm.data.store.tally import Tally


class StreamPosition(TypedDict):
    """The place between two windows. Checkpoints store it, so its keys never change."""

    samples: int  # The samples that came before it.
    window: int  # The windows that came before it.
    places: list[SourcePosition | None]  # For each source. None if it has given nothing yet.
    given: list[int]  # The tokens that each source has given.


class _Drawn(NamedTuple):
    sample: Sample
    scan: int


class _Window(NamedTuple):
    samples: list[Sample]
    end: StreamPosition


class Stream(IterableDataset[Sample]):
    """`weights` are the sources' proportions of the tokens, and `window` is how many samples are shuffled together."""

    def __init__(
        self, sources: Sequence[StreamedSource], weights: Sequence[float], window: int, seed: int | None
    ) -> None:
        self.sources = sources
        self.names = [source.label.name for source in sources]
        self.shares = np.array(weights, float) / sum(weights)
        self.window = window
        self.seed = seed
        self.typical_length = float(max(source.packing.block_size for source in sources))
        count = len(sources)
        beginning = StreamPosition(samples=0, window=0, places=[None] * count, given=[0] * count)
        self.begin_at(beginning, skipped=[Stretches()] * count, scan_by_scan=False)

    def begin_at(self, position: StreamPosition, *, skipped: list[Stretches], scan_by_scan: bool) -> None:
        """A branch begins at a later position, and leaves out each sample with a token that its trunk has seen.

        A window may hold several scans of a small source. With `scan_by_scan`, the shuffle keeps them in their order.
        """
        self.scan_by_scan = scan_by_scan
        self._beginning = position
        self.skipped = skipped  # For each source.
        # While the stream is read, these are the start and the end of the window that samples are taken from.
        self._known_positions = [position]
        self._open_window: _Window | None = None

    def of_sources(self, sources: Sequence[StreamedSource]) -> "Stream":
        """A stream that mixes and shuffles these sources as this one does its own."""
        other = Stream(sources, self.shares.tolist(), window=self.window, seed=self.seed)
        other.shares = self.shares  # Dividing them again could round them, and so change whose turn it is.
        other.begin_at(self._beginning, skipped=self.skipped, scan_by_scan=self.scan_by_scan)
        return other

    def position(self, samples_done: int) -> StreamPosition:
        """What `restore` needs, to go on after so many samples without reading them again."""
        for position in reversed(self._known_positions):
            if position["samples"] <= samples_done:
                return position
        return self._beginning

    def restore(self, position: StreamPosition) -> None:
        is_of_trunk = position["window"] < self._beginning["window"]  # A branch's first checkpoint has such a one.
        self._known_positions = [self._beginning if is_of_trunk else position]

    def taken_of_window(self, samples_done: int) -> list[Sample] | None:
        """Those of so many samples that come after their `position`. None unless that window is being read."""
        start = self.position(samples_done)
        wanted = samples_done - start["samples"]
        window = self._open_window
        if window and window.end["window"] == start["window"] + 1 and wanted <= len(window.samples):
            return window.samples[:wanted]
        return None if wanted else []

    def tallies(self) -> list[Tally]:
        """For each source, the account of what has been read so far, with each row counted once."""
        source_positions = self._known_positions[-1]["places"]
        return [Tally.from_json(position["read"]) if position else Tally() for position in source_positions]

    def cuts(self) -> list[Cuts]:
        """For each source, what has become of the long rows among those."""
        source_positions = self._known_positions[-1]["places"]
        return [position.get("cuts", Cuts()) if position else Cuts() for position in source_positions]

    def __iter__(self) -> Iterator[Sample]:
        return self.starting_at(0)

    def starting_at(self, samples_done: int, *, with_other_ranks: bool = False) -> Iterator[Sample]:
        """A thread reads the next window while this one is trained on.

        `with_other_ranks` shares the tokenizing. Every rank must then take the same samples, on its training thread.
        """
        start = self.position(samples_done)
        self._known_positions = [start]
        shared = SharedTokenizing(threads=self.sources[0].encoder.threads) if with_other_ranks else None
        reader = _WindowReader(self, start, shared)
        thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="hf-clm-stream")
        next_window = thread.submit(reader.read)
        try:
            while True:
                window = next_window.result()
                next_window = thread.submit(reader.read)
                self._known_positions = [start, window.end]
                self._open_window = window
                done_in_window = max(0, samples_done - start["samples"])
                yield from window.samples[done_in_window:]
                start = window.end
        finally:
            thread.shutdown(wait=False, cancel_futures=True)
            if shared:
                shared.stop()
                next_window.add_done_callback(lambda _: shared.close())


def _tokenized_by(shared: SharedTokenizing, stream: Stream) -> list[StreamedSource]:
    return [
        replace(source, encode_all=partial(shared.encode_all, source.encoder, share=share))
        for source, share in zip(stream.sources, stream.shares.tolist(), strict=True)
    ]


def _without(
    skipped: Stretches, samples: Iterator[tuple[Sample, SourcePosition]]
) -> Iterator[tuple[Sample, SourcePosition]]:
    for sample, position in samples:
        if not skipped.end or not skipped.overlaps(*sample.spans.T):
            yield sample, position


class _WindowReader:
    """Reads a stream's windows, one after the other, from `start` on."""

    def __init__(self, stream: Stream, start: StreamPosition, shared: SharedTokenizing | None) -> None:
        self._stream = stream
        self._samples_read = start["samples"]
        self._windows_read = start["window"]
        self._positions = list(start["places"])
        self._tokens_given = list(start["given"])
        sources = _tokenized_by(shared, stream) if shared else stream.sources
        by_source = zip(sources, self._positions, stream.skipped, strict=True)
        self._readers = [_without(skipped, source.samples(position)) for source, position, skipped in by_source]
        self._put_back: tuple[Sample, SourcePosition] | None = None
        self._exhausted: Exhausted | None = None

    def read(self) -> _Window:
        if self._exhausted is not None:
            raise self._exhausted
        turns, samples_by_source = self._draw()
        # Each source is shuffled within its own turns, which keeps the shares even through the window.
        shuffled = [self._shuffled(samples, source) for source, samples in enumerate(samples_by_source)]
        self._samples_read += len(turns)
        self._windows_read += 1
        end = StreamPosition(
            samples=self._samples_read,
            window=self._windows_read,
            places=list(self._positions),
            given=list(self._tokens_given),
        )
        return _Window(samples=[next(shuffled[source]) for source in turns], end=end)

    def _draw(self) -> tuple[list[int], list[list[_Drawn]]]:
        """Which source gives each sample of the window, and the samples that each source gives."""
        turns: list[int] = []
        samples_by_source: list[list[_Drawn]] = [[] for _ in self._readers]
        is_mixed = len(self._readers) > 1
        for _ in range(self._stream.window):
            source = self._source_furthest_behind() if is_mixed else 0
            try:
                drawn, position = self._put_back or next(self._readers[source])
            except Exhausted as error:
                # The run may end within this window, so only the next one raises the error.
                self._exhausted = error
                break
            self._put_back = None
            previous = self._positions[source]
            if not is_mixed and turns and previous and position["round"] != previous["round"]:
                # The window ends with the scan, so that a lone source is read through before any of it repeats.
                self._put_back = drawn, position
                break
            drawn.source = source
            self._positions[source] = position
            self._tokens_given[source] += len(drawn["input_ids"])
            samples_by_source[source].append(_Drawn(drawn, scan=position["round"]))
            turns.append(source)
        return turns, samples_by_source

    def _source_furthest_behind(self) -> int:
        return int((self._tokens_given / self._stream.shares).argmin())

    def _shuffled(self, samples: list[_Drawn], source: int) -> Iterator[Sample]:
        order = permutation(len(samples), seed=self._stream.seed, epoch=self._windows_read, source=source)
        shuffled = [samples[index] for index in order.tolist()]
        if self._stream.scan_by_scan:
            shuffled.sort(key=lambda drawn: drawn.scan)
        return (drawn.sample for drawn in shuffled)
