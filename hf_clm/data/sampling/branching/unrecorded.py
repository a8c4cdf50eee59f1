"""What a trunk had seen, where its checkpoint has no record of that. Its data is made again from the branch's."""

import dataclasses
import re
from typing import cast

import numpy as np

from hf_clm.data.sampling.branching.recording import record_of
from hf_clm.data.sampling.branching.schema import DataRecord
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.long_arrays import index_chunks
from hf_clm.data.sampling.order import COMPUTED, ORDER_KEY, StepOrder
from hf_clm.data.sampling.packing import SPLIT, Packing
from hf_clm.data.sampling.pooled_source import with_packing
from hf_clm.data.sampling.samples import Mixture, Samples, limited, sources_of
from hf_clm.data.sampling.source_label import SourceLabel
from hf_clm.data.sampling.stream import Stream, StreamPosition
from hf_clm.data.sampling.streamed_source import StreamedSource
from hf_clm.data.sampling.workload import Workload
from hf_clm.data.store.array_builder import Builder
from hf_clm.data.store.arrays import Arrays
from hf_clm.data.store.document_index import ArrayIndex
from hf_clm.data.store.in_memory import TokensInMemory
from hf_clm.errors import UserError
from hf_clm.system import disk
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
    ORDER_KEY,
)


def worked_out(
    branch: Workload, identity: JsonObject, *, step: int, tokens: int, position: StreamPosition | None
) -> DataRecord | None:
    """`identity` and the rest are the trunk's. None if nothing of its data concerns the branch."""
    dataset = cast(Samples | Mixture | Stream, branch.dataset)
    if identity["streaming"] != isinstance(dataset, Stream):
        return None
    contents = identity[CONTENTS].split("; ")
    seed = identity["seed"] if identity["data_seed"] is None else identity["data_seed"]
    if identity["train_sampling_strategy"] == "sequential":
        seed = None

    if isinstance(dataset, Stream):
        streamed = {source.label.content: source for source in dataset.sources}
        if streamed.keys().isdisjoint(contents):
            return None
        if not streamed.keys() >= set(contents):
            raise UserError(
                "branch_from: an earlier version of hf-clm wrote that checkpoint, and how far its stream had read a "
                "source can be told only with all the trunk's sources at hand. Keep them all in the mixture, if only "
                "with a tiny weight, or continue the trunk and branch from its next checkpoint."
            )
        stream = _stream([streamed[content] for content in contents], identity, seed)
        if position:
            stream.restore(position)
        trunk = dataclasses.replace(branch, dataset=stream, global_batch=identity["global batch"])
        # Reading the last sample that the trunk took opens that sample's window.
        if stream.taken_of_window(trunk.samples_before(step)) is None:
            next(stream.starting_at(trunk.samples_before(step) - 1))
    else:
        stored = {source.label.content: source for source in sources_of(dataset)}
        arrays = sources_of(dataset)[0].corpus.arrays
        sources = [stored[content] if content in stored else _stand_in(content, arrays) for content in contents]
        order = _order(sources, identity, seed)
        trunk = dataclasses.replace(branch, dataset=order.dataset, order=order)
    return record_of(trunk, step=step, tokens=[tokens if len(contents) == 1 else None] * len(contents))


def _stand_in(content: str, arrays: Arrays) -> Samples:
    """For a source that the branch lacks: as many tokens, in as many documents, which are all of one length."""
    tokens, documents = map(int, re.findall(r"\d+", content)[:2])

    def build(builder: Builder) -> None:
        bounds = builder.growing("bounds", np.int64)
        for numbers in index_chunks(documents):
            bounds.append((numbers * (tokens / documents)).round())
        bounds.append(tokens)

    bounds = arrays.get("even-documents", build, items=documents, key=[tokens, documents])["bounds"]
    digest = disk.digest_of(["even documents", tokens, documents])
    corpus = Corpus(TokensInMemory([]), ArrayIndex(bounds, checksums=None, digest=digest), arrays=arrays.child(digest))
    return Samples(corpus, Packing(block_size=tokens, packed=True), label=SourceLabel(content=content))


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
        keeps_former_order=identity.get(ORDER_KEY) != COMPUTED,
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
