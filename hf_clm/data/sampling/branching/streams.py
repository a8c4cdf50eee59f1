"""Moving a branch's stream to where its trunk's stood."""

import itertools

from hf_clm.data.sampling.branching.schema import DataRecord, SourceRecord
from hf_clm.data.sampling.packing import Packing
from hf_clm.data.sampling.pooled_source import with_packing
from hf_clm.data.sampling.stream import Stream, StreamPosition
from hf_clm.data.sampling.streamed_source import SourcePosition, StreamedSource
from hf_clm.data.sampling.stretches import Stretches
from hf_clm.system import ranks


def go_on_unchanged(stream: Stream, trunk: DataRecord, position: StreamPosition) -> None:
    skipped = [Stretches.from_text(source["skipped"]) for source in trunk["sources"]]
    stream.begin_at(position, skipped=skipped, scan_by_scan=trunk["scan_by_scan"])


def go_on_changed(
    stream: Stream, earlier: list[SourceRecord | None], *, samples: int, position: StreamPosition | None
) -> None:
    """Each source is read again from the start of the trunk's window, without what the trunk has seen of that.

    Every rank must call this. One works it out, since that may take tokenizing a pool.
    """
    places, skipped = ranks.run_and_share(lambda: _places_and_seen(stream, earlier), here=ranks.is_main())
    # The shares hold from here on, so no source makes up for what it has not given before.
    beginning = StreamPosition(
        samples=samples, window=position["window"] + 1 if position else 0, places=places, given=[0] * len(places)
    )
    stream.begin_at(beginning, skipped=skipped, scan_by_scan=True)


def _places_and_seen(
    stream: Stream, earlier: list[SourceRecord | None]
) -> tuple[list[SourcePosition | None], list[Stretches]]:
    places: list[SourcePosition | None] = []
    skipped = []
    for source, record in zip(stream.sources, earlier, strict=True):
        place, seen = _place_and_seen(source, record) if record else (None, Stretches())
        places.append(place)
        skipped.append(seen)
    return places, skipped


def _place_and_seen(source: StreamedSource, record: SourceRecord) -> tuple[SourcePosition | None, Stretches]:
    in_window = Stretches.from_text(record["seen"])
    seen = Stretches.from_text(record["skipped"]).joined_with(in_window.starts, in_window.ends)
    if record["place"] is None:
        return None, seen
    place = record["place"].copy()
    packing = Packing(**record["packing"])
    if packing != source.packing and place.get("given_of_pool"):
        # The pool will be cut into other samples, so those that it has given can be told only by their tokens.
        given = place.pop("given_of_pool")
        as_in_trunk = with_packing(source, packing, limit=None)
        for sample, _ in itertools.islice(as_in_trunk.samples(place), given):
            seen = seen.joined_with(*sample.spans.T)
    if source.limit is not None:
        place["count"] = min(place["count"], source.limit)
    return place, seen
