"""Chats begin alike, with their template's system prompt. Every layer but attention computes that start only once.

A token's hidden state depends on nothing after it, so equal starts have equal states.
"""

from collections.abc import Sized
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_clm.data.collator import ClmCollator
from hf_clm.data.reading.rows import IGNORED
from hf_clm.model.anatomy import has_dropout
from hf_clm.speed import usage
from hf_clm.speed.attention import Options, Segments
from hf_clm.speed.layout import HostBatch, Inputs, Padding, targets_of
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning
from hf_clm.speed.speed_ups import one_by_one
from hf_clm.system.device import Device

_SAMPLES_LOOKED_AT = 8
_WORTHWHILE_SHARE = 0.03  # Of the tokens. Below it, copying for attention costs what is saved.


class SharedStart(SpeedUp):
    name = "sharing the documents' start"

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        if has_dropout(setup.model) or setup.args.neftune_noise_alpha:  # Each document's start gets its own draws.
            return False
        has_several_documents = setup.recipe.micro_batch > 1 or setup.workload.isolated
        is_one_by_one = tuning.layout.by_document is one_by_one.arrange
        return is_one_by_one and has_several_documents and _first_samples_share_a_start(setup)

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_documents_arranged(arrange)

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "a shared start computed once"

    def ran(self, tuning: Tuning, reported: set[str]) -> bool:
        return one_by_one.OneByOne.name in reported  # Whether documents share a start differs from step to step.


def _first_samples_share_a_start(setup: Setup) -> bool:
    dataset = setup.workload.dataset
    if not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):  # A stream cannot be looked into.
        return False
    batch = ClmCollator()([dataset[index] for index in range(min(_SAMPLES_LOOKED_AT, len(dataset)))])
    ids = batch["input_ids"]
    positions = batch.get("position_ids", torch.arange(ids.shape[1]).expand_as(ids))
    return _shared_length(HostBatch(ids, targets_of(batch["labels"]), positions, uniform=False)) > 0


def _shared_length(batch: HostBatch) -> int:
    """How many tokens all the documents begin with, before any has a target. 0 if sharing them is not worthwhile."""
    lengths, kept = batch.documents()
    starts = torch.tensor([0, *lengths[:-1]]).cumsum(0)
    first_tokens = kept.nonzero()[:, 0][starts[:, None] + torch.arange(min(lengths) - 1)]
    ids, positions, targets = (values.flatten()[first_tokens] for values in (batch.ids, batch.positions, batch.targets))
    is_shared = ((ids == ids[0]) & (positions == positions[0]) & (targets == IGNORED)).all(0)
    shared = int(is_shared.cumprod(0).sum())
    return shared if shared * (len(lengths) - 1) >= _WORTHWHILE_SHARE * sum(lengths) else 0


def arrange(batch: HostBatch, padding: Padding, device: Device) -> tuple[Inputs, Tensor]:
    """Only the first document keeps the start."""
    shared = _shared_length(batch)
    if not shared:
        return one_by_one.arrange(batch, padding, device)
    lengths, kept = batch.documents()
    place_in_document = torch.cat([torch.arange(length) for length in lengths])
    is_computed = place_in_document >= shared
    is_computed[:shared] = True
    inputs, targets = batch.in_one_row(kept.masked_scatter(kept, is_computed), int(is_computed.sum()))
    segments = Expanded(
        token_in_slot=torch.where(is_computed, is_computed.cumsum(0) - 1, place_in_document),
        slot_of_token=is_computed.nonzero()[:, 0],
        documents=one_by_one.Lengths(lengths),
    )
    return {**inputs, "segments": segments}, targets


@dataclass
class Expanded(Segments):
    """A slot is a place in the row in which every document has its start."""

    token_in_slot: Tensor
    slot_of_token: Tensor
    documents: one_by_one.Lengths

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        usage.mark(SharedStart.name)
        query, key, value = map(self._in_slots, (query, key, value))
        return self.documents.attend(module, query, key, value, options).index_select(1, self.slot_of_token)

    def _in_slots(self, tensor: Tensor) -> Tensor:
        return tensor[0].transpose(0, 1).index_select(0, self.token_in_slot).transpose(0, 1)[None]
