"""Documents lie end to end in one row, and each is attended on its own. Best where a call is cheap: on a CPU."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_clm.speed import usage
from hf_clm.speed.attention import Options, Segments
from hf_clm.speed.layout import HostBatch, Inputs, Padding
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning
from hf_clm.speed.speed_ups import no_mask
from hf_clm.system.device import Device


class OneByOne(SpeedUp):
    name = "attention by document"
    why_idle = no_mask.NEEDS_OWN_MASKS

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        # A compiler would need a graph for each list of lengths.
        if not setup.device.is_cpu or setup.recipe.compilation.wanted:
            return False
        return no_mask.may_arrange_documents(tuning) and (setup.workload.ragged or setup.workload.isolated)

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_documents_arranged(arrange)

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "no padding" if setup.workload.ragged else "attention by document"


def arrange(batch: HostBatch, padding: Padding, device: Device) -> tuple[Inputs, Tensor]:
    if batch.uniform:  # One call then serves all the rows.
        return {"input_ids": batch.ids, "segments": Lengths([batch.ids.shape[1]])}, batch.targets
    lengths, kept = batch.documents()
    total = padding.token_count(sum(lengths))
    inputs, targets = batch.in_one_row(kept, total)
    if total > sum(lengths):  # The padding is one more document.
        lengths.append(total - sum(lengths))
    return {**inputs, "segments": Lengths(lengths)}, targets


@dataclass
class Lengths(Segments):
    lengths: list[int]

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        usage.mark(OneByOne.name)
        outputs = []
        for q, k, v in zip(self._split(query), self._split(key), self._split(value), strict=True):
            output, _ = sdpa_attention_forward(module, q, k, v, attention_mask=None, **options)
            outputs.append(output)
        return torch.cat(outputs, dim=1)

    def _split(self, tensor: Tensor) -> list[Tensor]:
        """Along the tokens as they lie in memory, so that backward joins the documents without reordering them."""
        documents = tensor.transpose(1, 2).split(self.lengths, dim=1)
        return [document.transpose(1, 2) for document in documents]
