"""Isolated documents stay in their rows, under one mask for the whole pass. Attention is then one call."""

from dataclasses import dataclass

from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_clm.data.reading.rows import IGNORED
from hf_clm.speed import usage
from hf_clm.speed.attention import Segments
from hf_clm.speed.layout import Inputs, Padding, Rows
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning
from hf_clm.speed.speed_ups import no_mask
from hf_clm.system.device import Device


class DocumentMask(SpeedUp):
    name = "the document mask"
    why_idle = no_mask.NEEDS_OWN_MASKS

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        return no_mask.is_open(tuning) and setup.workload.isolated

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_layout(by_document=arrange)

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "documents isolated by one mask"


def arrange(rows: Rows, padding: Padding, device: Device) -> tuple[Inputs, Tensor]:
    positions = padding.applied(rows.positions, 0)
    document = device.send((positions == 0).cumsum(1))
    mask = (document[:, :, None] == document[:, None, :]).tril()[:, None]
    inputs: Inputs = {"input_ids": padding.applied(rows.ids, 0), "position_ids": positions, "segments": Mask(mask)}
    return inputs, padding.applied(rows.targets, IGNORED)


@dataclass
class Mask(Segments):
    allowed: Tensor  # (rows, 1, length, length)

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict) -> Tensor:
        usage.mark(DocumentMask.name)
        return sdpa_attention_forward(module, query, key, value, self.allowed, **options)[0]
