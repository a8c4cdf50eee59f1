"""Rows lie end to end for every layer but attention, which gets them back as padded rows, in one call.

This serves where flex attention cannot: with attention dropout, on older GPUs, and in compiled code on a CPU.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_clm.speed import usage
from hf_clm.speed.attention import Segments
from hf_clm.speed.layout import Inputs, Padding, Rows
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning
from hf_clm.speed.speed_ups import no_mask
from hf_clm.system.device import Device


class UnpaddedLayers(SpeedUp):
    name = "flattening rows"
    why_idle = no_mask.NEEDS_OWN_MASKS

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        # Isolated documents are too many and too unlike in length to get a row each.
        return no_mask.is_open(tuning) and setup.workload.ragged and not setup.workload.isolated and setup.share > 1

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_layout(by_document=arrange)

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "no padding outside attention"


def arrange(rows: Rows, padding: Padding, device: Device) -> tuple[Inputs, Tensor]:
    lengths, kept = rows.documents()
    total, width = padding.token_count(sum(lengths)), padding.row_length(max(lengths))
    inputs, targets = rows.in_one_row(kept, total)
    sizes = torch.tensor(lengths + [0] * (padding.rows - len(lengths)))
    real = torch.arange(width) < sizes[:, None]
    # Padding reads the first token, and nothing with a target reads the padding.
    tokens = torch.zeros(real.shape, dtype=torch.long).masked_scatter(real, torch.arange(sum(lengths)))
    slots = F.pad(real.flatten().nonzero()[:, 0], (0, total - sum(lengths)))
    return {**inputs, "segments": Slots(device.send(tokens), device.send(slots))}, targets


@dataclass
class Slots(Segments):
    tokens: Tensor  # (rows, length): the token in each slot of the padded rows
    slots: Tensor  # (tokens,): each token's slot

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict) -> Tensor:
        usage.mark(UnpaddedLayers.name)
        padded = [self._as_rows(tensor) for tensor in (query, key, value)]
        output = sdpa_attention_forward(module, *padded, None, **options)[0]
        return output.flatten(0, 1).index_select(0, self.slots)[None]

    def _as_rows(self, tensor: Tensor) -> Tensor:
        chosen = tensor[0].transpose(0, 1).index_select(0, self.tokens.flatten())
        return chosen.unflatten(0, self.tokens.shape).transpose(1, 2)
