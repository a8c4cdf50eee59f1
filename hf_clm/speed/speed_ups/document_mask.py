"""Isolated documents stay in their rows, under one mask for the whole batch. Attention is then one call."""

from dataclasses import dataclass

from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_clm.data.reading.rows import IGNORED
from hf_clm.speed import usage
from hf_clm.speed.attention import Options, Segments
from hf_clm.speed.layout import HostBatch, Inputs, Padding
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning
from hf_clm.speed.speed_ups import no_mask
from hf_clm.system.device import Device


class DocumentMask(SpeedUp):
    name = "the document mask"
    why_idle = no_mask.NEEDS_OWN_MASKS

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        return no_mask.may_arrange_documents(tuning) and setup.workload.isolated

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_documents_arranged(arrange)

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "documents isolated by one mask"


def arrange(batch: HostBatch, padding: Padding, device: Device) -> tuple[Inputs, Tensor]:
    positions = padding.pad(batch.positions, fill=0)
    document_of_token = device.send((positions == 0).cumsum(1))
    in_same_document = document_of_token[:, :, None] == document_of_token[:, None, :]
    inputs: Inputs = {
        "input_ids": padding.pad(batch.ids, fill=0),
        "position_ids": positions,
        "segments": Mask(in_same_document.tril()[:, None]),
    }
    return inputs, padding.pad(batch.targets, fill=IGNORED)


@dataclass
class Mask(Segments):
    allowed: Tensor  # (rows, 1, length, length)

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        usage.mark(DocumentMask.name)
        output, _ = sdpa_attention_forward(module, query, key, value, attention_mask=self.allowed, **options)
        return output
