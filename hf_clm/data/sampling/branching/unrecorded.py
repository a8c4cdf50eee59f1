"""What a trunk had seen, where its checkpoint has no record of that. Its data is made again from the branch's."""

import dataclasses
from typing import cast

from hf_clm.data.sampling.branching.branch_order import sources_of
from hf_clm.data.sampling.branching.recording import record_of
from hf_clm.data.sampling.branching.schema import DataRecord
from hf_clm.data.sampling.order import StepOrder
from hf_clm.data.sampling.packing import SPLIT, Packing
from hf_clm.data.sampling.pooled_source import with_packing
from hf_clm.data.sampling.samples import Mixture, Samples, limited
from hf_clm.data.sampling.stream import Stream, StreamPosition
from hf_clm.data.sampling.streamed_source import StreamedSource
from hf_clm.data.sampling.workload import Workload
from hf_clm.errors import UserError
from hf_clm.system.types import Json, JsonObject

CONTENTS = "training data"
# Those of a run's identity that decide its samples and their order.
IDENTITY_KEYS = (
    CONTENTS,
    "block_size",
    "packing",
    "too_long",
    "isolate_documents",
    "train_file weights",
    "max_train_samples",
    "streaming",
    "shuffle_buffer",
    "global batch",
    "seed",
    "data_seed",
    "train_sampling_strategy",
    "dataloader_drop_last",
    "recipe",
)


def worked_out(
    branch: Workload, identity: JsonObject, *, step: int, tokens: int, position: StreamPosition | None
) -> DataRecord | None:
    """`identity` and the rest are the trunk's. None if the branch has none of its sources."""
    dataset = cast(Samples | Mixture | Stream, branch.dataset)
    own = dataset.sources if isinstance(dataset, Stream) else sources_of(dataset)
    by_content = {source.label.content: source for source in own}
    contents = identity[CONTENTS].split("; ")
    sources = [by_content[content] for content in contents if content in by_content]
    if not sources:
        return None
    if len(sources) < len(contents):
        raise UserError(
            "branch_from: an earlier version of hf-clm wrote that checkpoint, and how far it had read a source can be "
            "told only with all the trunk's sources at hand. Keep them all in the mixture, if only with a tiny weight, "
            "or continue the trunk and branch from its next checkpoint."
        )

    seed = identity["seed"] if identity["data_seed"] is None else identity["data_seed"]
    if identity["train_sampling_strategy"] == "sequential":
        seed = None
    if isinstance(dataset, Stream):
        stream = _stream(cast(list[StreamedSource], sources), identity, seed)
        if position:
            stream.restore(position)
        trunk = dataclasses.replace(branch, dataset=stream, global_batch=identity["global batch"])
    else:
        order = _order(cast(list[Samples], sources), identity, seed)
        trunk = dataclasses.replace(branch, dataset=order.dataset, order=order)
    return record_of(trunk, step=step, tokens=[tokens if len(sources) == 1 else None] * len(sources))


def _order(sources: list[Samples], identity: JsonObject, seed: int | None) -> StepOrder:
    cut = [Samples(each.corpus, _packing(identity, number), label=each.label) for number, each in enumerate(sources)]
    cut = limited(cut, identity["max_train_samples"])
    weights = [_of_source(identity["train_file weights"], number) for number in range(len(cut))]
    return StepOrder(
        cut[0] if len(cut) == 1 else Mixture(cut, weights if all(weights) else None),
        global_batch=identity["global batch"],
        seed=seed,
        strategy=identity["train_sampling_strategy"],
        drop_last=bool(identity["dataloader_drop_last"]),
        shuffles_as_trainer=identity.get("recipe") == "trl",
    )


def _stream(sources: list[StreamedSource], identity: JsonObject, seed: int | None) -> Stream:
    cut, weights = [], []
    for number, source in enumerate(sources):
        cut.append(with_packing(source, _packing(identity, number), limit=identity["max_train_samples"]))
        weights.append(_of_source(identity["train_file weights"], number) or source.default_weight)
    return Stream(cut, weights, window=identity["shuffle_buffer"], seed=seed)


def _packing(identity: JsonObject, number: int) -> Packing:
    packing = _of_source(identity["packing"], number)
    return Packing(
        block_size=_of_source(identity["block_size"], number),
        packed=packing is True,
        isolate_documents=identity["isolate_documents"],
        whole=packing == "whole",
        too_long=_of_source(identity.get("too_long", SPLIT), number),
        like_trl=identity.get("recipe") == "trl",
    )


def _of_source(value: Json, number: int) -> Json:
    return value[number] if isinstance(value, list) else value
