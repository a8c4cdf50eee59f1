"""Rows lie end to end for every layer but attention, which gets them back as padded rows, in one call.

This serves where flex attention cannot: with attention dropout, on older GPUs, and in compiled code on a CPU.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_clm.speed import usage
from hf_clm.speed.attention import Options, Segments
from hf_clm.speed.layout import HostBatch, Inputs, Padding
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning
from hf_clm.speed.speed_ups import no_mask
from hf_clm.system.device import Device


class UnpaddedLayers(SpeedUp):
    name = "flattening rows"
    why_idle = no_mask.NEEDS_OWN_MASKS

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        # Isolated documents are too many and too unlike in length to get a row each.
        if setup.workload.isolated:
            return False
        return no_mask.may_arrange_documents(tuning) and setup.workload.ragged and setup.share > 1

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_documents_arranged(arrange)

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "no padding outside attention"


def arrange(batch: HostBatch, padding: Padding, device: Device) -> tuple[Inputs, Tensor]:
    lengths, kept = batch.documents()
    real_tokens = sum(lengths)
    total = padding.token_count(real_tokens)
    inputs, targets = batch.in_one_row(kept, total)
    row_lengths = torch.tensor(lengths + [0] * (padding.rows - len(lengths)))
    is_real = torch.arange(padding.row_length(max(lengths))) < row_lengths[:, None]
    # Padding reads the first token, and nothing with a target reads the padding.
    token_in_slot = torch.zeros(is_real.shape, dtype=torch.long).masked_scatter(is_real, torch.arange(real_tokens))
    slot_of_token = F.pad(is_real.flatten().nonzero()[:, 0], (0, total - real_tokens))
    return {**inputs, "segments": Slots(device.send(token_in_slot), device.send(slot_of_token))}, targets


@dataclass
class Slots(Segments):
    """A slot is a place in the padded rows."""

    token_in_slot: Tensor  # (rows, length)
    slot_of_token: Tensor  # (tokens,)

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        usage.mark(UnpaddedLayers.name)
        query, key, value = map(self._as_rows, (query, key, value))
        output, _ = sdpa_attention_forward(module, query, key, value, attention_mask=None, **options)
        return output.flatten(0, 1).index_select(0, self.slot_of_token)[None]

    def _as_rows(self, tensor: Tensor) -> Tensor:
        """From (1, heads, tokens, width) to (rows, heads, length, width)."""
        slots = tensor[0].transpose(0, 1).index_select(0, self.token_in_slot.flatten())
        return slots.unflatten(0, self.token_in_slot.shape).transpose(1, 2)
