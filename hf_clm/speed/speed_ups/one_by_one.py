"""Documents lie end to end in one row, and each is attended on its own. Best where a call is cheap: on a CPU."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_clm.speed import usage
from hf_clm.speed.attention import Segments
from hf_clm.speed.layout import Inputs, Padding, Rows
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning
from hf_clm.speed.speed_ups import no_mask
from hf_clm.system.device import Device


class OneByOne(SpeedUp):
    name = "attention by document"
    why_idle = no_mask.NEEDS_OWN_MASKS

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        # A compiler would need a graph for each list of lengths.
        cheap_calls = setup.device.is_cpu and not setup.recipe.compilation.wanted
        return no_mask.is_open(tuning) and cheap_calls and (setup.workload.ragged or setup.workload.isolated)

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_layout(by_document=arrange)

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "no padding" if setup.workload.ragged else "attention by document"


def arrange(rows: Rows, padding: Padding, device: Device) -> tuple[Inputs, Tensor]:
    if rows.uniform:  # one call then serves all the rows
        return {"input_ids": rows.ids, "segments": Lengths([rows.ids.shape[1]])}, rows.targets
    lengths, kept = rows.documents()
    total = padding.token_count(sum(lengths))
    inputs, targets = rows.in_one_row(kept, total)
    if total > sum(lengths):
        lengths.append(total - sum(lengths))
    return {**inputs, "segments": Lengths(lengths)}, targets


@dataclass
class Lengths(Segments):
    lengths: list[int]

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict) -> Tensor:
        usage.mark(OneByOne.name)
        # Split along the tokens as they lie in memory, so that backward joins the pieces without reordering them.
        pieces = [[p.transpose(1, 2) for p in t.transpose(1, 2).split(self.lengths, 1)] for t in (query, key, value)]
        outputs = [sdpa_attention_forward(module, q, k, v, None, **options)[0] for q, k, v in zip(*pieces, strict=True)]
        return torch.cat(outputs, 1)
