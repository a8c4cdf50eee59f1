"""Noting in a checkpoint how far each source has been read."""

import dataclasses
from collections.abc import Sequence
from typing import cast

import numpy as np

from hf_clm.data.sampling.branching.branch_order import BranchOrder
from hf_clm.data.sampling.branching.rest_of_scan import position_after
from hf_clm.data.sampling.branching.schema import (
    DataRecord,
    DataState,
    OrderSettings,
    ScanPosition,
    SourceRecord,
    Start,
)
from hf_clm.data.sampling.order import COMPUTED, StepOrder
from hf_clm.data.sampling.samples import Mixture, Samples, sources_of
from hf_clm.data.sampling.stream import Stream
from hf_clm.data.sampling.streamed_source import StreamedSource
from hf_clm.data.sampling.stretches import Stretches
from hf_clm.data.sampling.workload import Workload
from hf_clm.system.types import JsonObject


def record(state: DataState, workload: Workload, dataset: object, *, step: int) -> None:
    """Put into the run's state what a resume and a branch need to know of the data after that step."""
    if isinstance(dataset, Stream):
        samples_done = workload.samples_before(step)
        state["stream"] = dataset.position(samples_done)
        if dataset.taken_of_window(samples_done) is None:  # A user's loader reads ahead, or in other processes.
            return
    if workload.order and workload.order.is_computed:
        state["sample_order"] = COMPUTED
    if dataset is workload.dataset and isinstance(dataset, Samples | Mixture | Stream):
        state["data"] = cast(JsonObject, record_of(workload, step=step, tokens=_tokens_by_source(state, workload)))


def record_of(workload: Workload, *, step: int, tokens: list[int | None]) -> DataRecord:
    sources = source_records(workload)
    for source, its_tokens in zip(sources, tokens, strict=True):
        source["tokens"] = its_tokens

    if isinstance(workload.dataset, Stream):
        epoch, samples, epoch_left = 0, workload.samples_before(step), 1.0
        _note_places(sources, workload.dataset, samples)
    else:
        order = workload.order
        assert order is not None
        epoch, samples = order.samples_taken(step)
        for source, position in zip(sources, _scan_positions(order, epoch, samples), strict=True):
            source["scanned"] = position
        if isinstance(order, BranchOrder):
            samples += order.skipped_in(epoch)
        epoch_left = 1 - order.place(step)[1] / order.steps_per_epoch

    branch = workload.branch
    return DataRecord(
        step=step,
        order=order_settings(workload),
        sources=sources,
        resting=cast(list[SourceRecord], branch.resting) if branch else [],
        start=cast(Start | None, branch.start) if branch else None,
        epoch=epoch,
        samples=samples,
        epoch_left=epoch_left,
        scan_by_scan=isinstance(workload.dataset, Stream) and workload.dataset.scan_by_scan,
    )


def order_settings(workload: Workload) -> OrderSettings:
    if isinstance(workload.dataset, Stream):
        return OrderSettings(
            global_batch=workload.global_batch,
            seed=workload.dataset.seed,
            window=workload.dataset.window,
            drop_last=False,
            by_length=False,
            as_trainer=False,
        )
    order = workload.order
    assert order is not None
    settings = OrderSettings(
        global_batch=order.global_batch,
        seed=order.seed,
        window=None,
        drop_last=order.drop_last,
        by_length=order.groups_by_length,
        as_trainer=order.shuffles_as_trainer,
    )
    if order.is_computed:
        settings["computed"] = True
    return settings


def source_records(workload: Workload) -> list[SourceRecord]:
    """What the sources are, without how far they have been read."""
    dataset = cast(Samples | Mixture | Stream, workload.dataset)
    sources: Sequence[Samples | StreamedSource] = [dataset] if isinstance(dataset, Samples) else dataset.sources
    shares = [1.0] if isinstance(dataset, Samples) else dataset.shares.tolist()
    return [
        SourceRecord(
            name=source.label.name,
            path=source.label.path,
            content=source.label.content,
            packing=dataclasses.asdict(source.packing),
            limit=len(source) if isinstance(source, Samples) else source.limit,
            share=share,
            tokens=None,
        )
        for source, share in zip(sources, shares, strict=True)
    ]


def first_position(order: StepOrder, number: int) -> ScanPosition:
    """Of a source that no run has read."""
    is_as_trainer = order.shuffles_as_trainer and isinstance(order.dataset, Samples)
    return ScanPosition(scan=0, shuffle=None if is_as_trainer else number, legs=[])


def _note_places(sources: list[SourceRecord], stream: Stream, samples_done: int) -> None:
    places = stream.position(samples_done)["places"]
    taken = stream.taken_of_window(samples_done)
    assert taken is not None
    for number, (source, place) in enumerate(zip(sources, places, strict=True)):
        spans = np.concatenate([np.zeros((0, 2), np.int64), *(each.spans for each in taken if each.source == number)])
        source["place"] = place
        source["seen"] = Stretches().joined_with(*spans.T).to_text()
        offset = place.get("offset", 0) if place else 0
        source["skipped"] = stream.skipped[number].without_those_before(offset).to_text()


def _scan_positions(order: StepOrder, epoch: int, taken: int) -> list[ScanPosition]:
    """`taken` is a place in that epoch."""
    sources = sources_of(cast(Samples | Mixture, order.dataset))
    bounds = np.cumsum([0, *map(len, sources)])
    # A source's samples keep their order in an epoch, except within the group that is being sorted by length.
    end_of_group = order.end_of_group(epoch, taken)
    put_off = order.between(epoch, taken, end_of_group)
    drawn = order.drawn_by(epoch, end_of_group)
    redraw = order.start["redraw"] if isinstance(order, BranchOrder) else None

    positions = []
    for number, source in enumerate(sources):
        first, end = bounds[number : number + 2]
        untrained = (put_off[(first <= put_off) & (put_off < end)] - first).tolist()
        start = redraw["scanned"][number] if redraw else first_position(order, number)
        scans = order.scans_of(number)
        positions.append(position_after(start, scans, source, drawn=drawn[number], untrained=untrained))
    return positions


def _tokens_by_source(state: DataState, workload: Workload) -> list[int | None]:
    dataset = workload.dataset
    if isinstance(dataset, Mixture | Stream) and len(dataset.sources) > 1:
        counted = state.get("sources", {})
        return [counted.get(source.label.name, {}).get("tokens") for source in dataset.sources]
    tokens = state.get("tokens", 0)
    if workload.branch is None:
        return [tokens]
    (before,) = workload.branch.tokens_by_source
    return [None if before is None else before + tokens - workload.branch.tokens]
