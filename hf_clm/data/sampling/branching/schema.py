"""What a checkpoint stores about the data that its run has seen. The keys never change."""

from typing import NotRequired, TypedDict

from hf_clm.data.sampling.stream import StreamPosition
from hf_clm.data.sampling.streamed_source import SourcePosition
from hf_clm.system.types import JsonObject


class Leg(TypedDict):
    """What one run has taken from a scan of a stored source. Its order follows from the legs before it."""

    packing: JsonObject
    limit: int | None  # The source's samples, under that packing.
    seed: int | None
    drawn: int  # The first so many of that order.
    untrained: list[int]  # Those among them that group_by_length had put off.
    computed: NotRequired[bool]  # It is there only if that order is computed.


class ScanPosition(TypedDict):
    """How far a stored source has been read."""

    scan: int  # The scans that are finished.
    shuffle: int | None  # The source's number in the run that first shuffled it, or None for Trainer's shuffle.
    legs: list[Leg]


class SourceRecord(TypedDict):
    """A stored source has `scanned`, and a streamed one the keys after that."""

    name: str
    path: str
    content: str  # Its description in the run's identity.
    packing: JsonObject
    limit: int | None
    share: float
    tokens: int | None  # Those trained on. None where they were not counted.
    scanned: NotRequired[ScanPosition]
    place: NotRequired[SourcePosition | None]
    # Stretches after that place: those that the run has trained on, and those that it skips since a trunk has.
    seen: NotRequired[str]
    skipped: NotRequired[str]


class OrderSettings(TypedDict):
    global_batch: int
    seed: int | None
    window: int | None  # Only a stream has one.
    drop_last: bool
    by_length: bool
    as_trainer: bool
    computed: NotRequired[bool]  # It is there only if the order is computed.


class Redraw(TypedDict):
    """Where the stored data or its shuffling last changed. The epochs from there on are drawn anew."""

    epoch: int
    draws: list[int]  # The samples that each source gives to the rest of that epoch.
    scanned: list[ScanPosition]


class Start(TypedDict):
    """Where a run's steps left those of its trunk. A branch that changes nothing of them has its trunk's start."""

    step: int
    tokens: int
    epoch: int
    samples: int  # Those that had been taken, of that epoch or of a stream.
    redraw: Redraw | None


class DataRecord(TypedDict):
    step: int
    order: OrderSettings
    sources: list[SourceRecord]
    resting: list[SourceRecord]  # Those of earlier trunks that this run has left out. A later branch may go on.
    start: Start | None  # None for the steps of a run that is no branch.
    epoch: int
    samples: int  # Those that have been taken, of that epoch or of a stream.
    epoch_left: float  # As a share of it.
    scan_by_scan: bool  # See Stream.begin_at.


class DataState(TypedDict, total=False):
    """The part of a run's state that concerns the data."""

    tokens: int
    sources: dict[str, JsonObject]
    stream: StreamPosition
    data: JsonObject  # A DataRecord.
    sample_order: str
