"""A branch's samples and its length, from what its trunk's checkpoint says of the data."""

import dataclasses
import math
from collections.abc import Mapping
from typing import cast

import numpy as np

from hf_clm.config.recipe import Recipe
from hf_clm.data.sampling.branching import matching, streams, unrecorded
from hf_clm.data.sampling.branching.branch_order import BranchOrder
from hf_clm.data.sampling.branching.recording import first_position, order_settings, source_records
from hf_clm.data.sampling.branching.rest_of_scan import scans_from
from hf_clm.data.sampling.branching.schema import DataRecord, DataState, Redraw, SourceRecord, Start
from hf_clm.data.sampling.order import MOST_SAMPLES_DRAWN, StepOrder
from hf_clm.data.sampling.samples import Mixture, Samples
from hf_clm.data.sampling.stream import Stream
from hf_clm.data.sampling.workload import Branching, Workload
from hf_clm.system import ranks
from hf_clm.system.types import Json, JsonObject

_NEXT_SAMPLE = "goes on with the next unseen sample"
_ESTIMATED = "how far the trunk had read is an estimate, since an earlier version wrote its checkpoint"
_UNKNOWN = "goes on as if these settings had held from step 0, since the trunk's are not known"


def data_of_trunk(state: DataState, identity: Mapping[str, Json], *, step: int) -> JsonObject:
    """All that `continued` needs of the trunk's checkpoint, as JSON that a branch can keep."""
    trunk: JsonObject = {"step": step, "tokens": state.get("tokens", 0), "stream": state.get("stream")}
    # An earlier version that resumes a run hands on a record which it does not renew.
    if state.get("data", {}).get("step") == step:
        trunk["record"] = state["data"]
    elif unrecorded.CONTENTS in identity:
        trunk["identity"] = {key: identity[key] for key in unrecorded.IDENTITY_KEYS if key in identity}
    return trunk


def continued(workload: Workload, recipe: Recipe, trunk: JsonObject) -> Workload:
    """`workload` is that of a new run with the branch's settings. If its data is a stream, this moves it on."""
    step, tokens = trunk["step"], trunk["tokens"]
    own = source_records(workload)
    record: DataRecord | None = trunk.get("record")
    if "identity" in trunk:
        record = ranks.run_and_share(
            lambda: unrecorded.worked_out(
                workload, trunk["identity"], step=step, tokens=tokens, position=trunk["stream"]
            ),
            here=ranks.is_main(),
        )
    elif record is None:
        unknown = Branching(step=step, tokens=tokens, tokens_by_source=[None] * len(own), notes=(_UNKNOWN,))
        return dataclasses.replace(workload, branch=unknown)

    if workload.order and record and _has_former_order(record):
        workload.order.keeps_former_order = True
    matched = matching.match(own, [*record["sources"], *record["resting"]] if record else [])
    if record and _has_same_order(workload, own, record):
        start = _start_in_same_order(workload, record, trunk)
        notes: tuple[str, ...] = (_NEXT_SAMPLE,)
    else:
        start = _start_in_new_order(workload, record, trunk, matched.earlier)
        notes = matching.notes(own, matched, is_streamed=workload.order is None)
        if "identity" in trunk and matched.resting and any(matched.earlier):
            notes += (_ESTIMATED,)
    branch = Branching(
        step=step,
        tokens=tokens,
        tokens_by_source=[earlier["tokens"] if earlier else 0 for earlier in matched.earlier],
        notes=notes,
        start=cast(JsonObject | None, start),
        resting=cast(list[JsonObject], matched.resting),
    )
    if start is None:
        return dataclasses.replace(workload, branch=branch)
    order = workload.order and BranchOrder(workload.order, start)
    steps = _total_steps(recipe, start, order, tokens_per_sample=workload.typical_length)
    return dataclasses.replace(workload, branch=branch, order=order, steps=steps)


def _has_former_order(trunk: DataRecord) -> bool:
    """Whether the trunk draws its order whole although it has so many samples. Its branches then do so too."""
    is_stored = trunk["order"]["window"] is None
    samples = sum(source["limit"] or 0 for source in trunk["sources"])
    return is_stored and samples > MOST_SAMPLES_DRAWN and not trunk["order"].get("computed")


def _has_same_order(workload: Workload, own: list[SourceRecord], trunk: DataRecord) -> bool:
    """Whether the samples follow each other as in the trunk, however many make a step."""

    def deciding(sources: list[SourceRecord]) -> list[tuple]:
        return [(source["content"], source["packing"], source["limit"], source["share"]) for source in sources]

    if deciding(own) != deciding(trunk["sources"]):
        return False
    settings = order_settings(workload)
    if settings["by_length"]:  # The groups that are sorted follow from the global batch.
        return settings == trunk["order"]
    steps_as_in_trunk = {"global_batch": trunk["order"]["global_batch"], "drop_last": trunk["order"]["drop_last"]}
    return {**settings, **steps_as_in_trunk} == trunk["order"]


def _start_in_same_order(workload: Workload, record: DataRecord, trunk: JsonObject) -> Start | None:
    if isinstance(workload.dataset, Stream) and trunk["stream"]:
        streams.go_on_unchanged(workload.dataset, record, trunk["stream"])
    if order_settings(workload) == record["order"]:
        return record["start"]
    return Start(
        step=trunk["step"],
        tokens=trunk["tokens"],
        epoch=record["epoch"],
        samples=record["samples"],
        redraw=record["start"]["redraw"] if record["start"] else None,
    )


def _start_in_new_order(
    workload: Workload, record: DataRecord | None, trunk: JsonObject, earlier: list[SourceRecord | None]
) -> Start:
    start = Start(step=trunk["step"], tokens=trunk["tokens"], epoch=0, samples=0, redraw=None)
    if isinstance(workload.dataset, Stream):
        was_streamed = record is not None and record["order"]["window"] is not None
        start["samples"] = record["samples"] if record and was_streamed else 0
        streams.go_on_changed(workload.dataset, earlier, samples=start["samples"], position=trunk["stream"])
    else:
        assert workload.order is not None
        redraw = _redraw(workload.order, record, earlier)
        start["redraw"] = redraw
        start["epoch"] = redraw["epoch"]
    return start


def _redraw(order: StepOrder, trunk: DataRecord | None, earlier: list[SourceRecord | None]) -> Redraw:
    """The trunk's epoch goes on for the share of it that is left, in whole steps."""
    dataset = cast(Samples | Mixture, order.dataset)
    scanned = [source["scanned"] if source else first_position(order, number) for number, source in enumerate(earlier)]
    epoch, epoch_left = (trunk["epoch"], trunk["epoch_left"]) if trunk else (0, 1.0)
    if isinstance(dataset, Samples) and trunk and trunk["sources"] == earlier:  # A lone source's epoch is its scan.
        scans = scans_from(scanned[0], dataset, seed=order.seed, is_computed=order.is_computed)
        return Redraw(epoch=epoch, draws=[scans.left_in_scan], scanned=scanned)
    samples = min(len(dataset), round(epoch_left * order.steps_per_epoch) * order.global_batch)
    running_totals = np.rint(np.cumsum(order.draws) * (samples / len(dataset))).astype(int)
    return Redraw(epoch=epoch, draws=np.diff(running_totals, prepend=0).tolist(), scanned=scanned)


def _total_steps(recipe: Recipe, start: Start, order: StepOrder | None, *, tokens_per_sample: float) -> int:
    """The steps, the tokens and the epochs all count from the trunk's step 0."""
    limit = recipe.max_steps
    if recipe.max_tokens:
        tokens_left = recipe.max_tokens - start["tokens"]
        limit = start["step"] + math.ceil(tokens_left / (recipe.global_batch * tokens_per_sample))
    if order is None:
        assert limit is not None
        return limit
    steps_of_the_epochs = math.ceil(recipe.epochs * order.steps_per_epoch) - order.steps_ahead
    if limit is None:
        return steps_of_the_epochs
    return min(limit, steps_of_the_epochs) if recipe.ends_at_earlier_limit else limit
