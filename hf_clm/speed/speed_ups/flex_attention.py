"""Documents lie end to end in one row, and flex attention skips the blocks between them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from hf_clm.model.anatomy import has_attention_dropout
from hf_clm.speed import usage
from hf_clm.speed.attention import Segments
from hf_clm.speed.layout import Inputs, Padding, Rows
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning
from hf_clm.speed.speed_ups import no_mask
from hf_clm.system import internals
from hf_clm.system.device import Device

BLOCK = 128


class FlexAttention(SpeedUp):
    name = "flex attention"
    why_idle = no_mask.NEEDS_OWN_MASKS

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        possible = setup.device.flex_attention and not has_attention_dropout(setup.config)
        return no_mask.is_open(tuning) and possible and (setup.workload.ragged or setup.workload.isolated)

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_layout(by_document=arrange)

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "no padding through flex attention" if setup.workload.ragged else "documents isolated by flex attention"


def arrange(rows: Rows, padding: Padding, device: Device) -> tuple[Inputs, Tensor]:
    lengths, kept = rows.documents()
    total = padding.token_count(sum(lengths))
    total = max(2 * BLOCK, total + -total % BLOCK)  # a single block would be compiled as a case of its own
    inputs, targets = rows.in_one_row(kept, total)
    lengths += [1] * (total - sum(lengths))  # so that padding attends to nothing else
    return {**inputs, "segments": Blocks(block_mask(lengths, device))}, targets


@dataclass
class Blocks(Segments):
    mask: BlockMask

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict) -> Tensor:
        usage.mark(FlexAttention.name)
        query, key = query.to(value.dtype), key.to(value.dtype)  # rotary embeddings leave them in float32
        scale, grouped = options.get("scaling"), query.shape[1] != key.shape[1]
        if torch.compiler.is_compiling():
            output = flex_attention(query, key, value, block_mask=self.mask, scale=scale, enable_gqa=grouped)
        else:
            query, key, value = map(_in_one_form, (query, key, value))
            with internals.tracing_settings():
                output = _compiled_alone()(query, key, value, block_mask=self.mask, scale=scale, enable_gqa=grouped)
        assert isinstance(output, Tensor)
        return output.transpose(1, 2).contiguous()


def _in_one_form(tensor: Tensor) -> Tensor:
    """Under LoRA, which inputs need a gradient differs by layer, and each combination would be compiled."""
    return tensor.detach().requires_grad_() if torch.is_grad_enabled() and not tensor.requires_grad else tensor


@cache
def _compiled_alone() -> Callable:
    return usage.Compiler(FlexAttention.name, dynamic=True).compile(flex_attention)


def block_mask(lengths: list[int], device: Device) -> BlockMask:
    """Which blocks attend to which follows from the lengths, so no mask of tokens × tokens is ever formed."""
    total = sum(lengths)
    starts = np.repeat(np.cumsum(lengths) - lengths, lengths)
    starts = np.append(starts, np.arange(total, total + -total % BLOCK))
    blocks = np.arange(len(starts) // BLOCK)
    queries, keys = blocks[:, None], blocks[None, :]
    reached = (keys <= queries) & (keys >= starts[::BLOCK, None] // BLOCK)
    full = (keys < queries) & (keys * BLOCK >= starts[BLOCK - 1 :: BLOCK, None])

    def listed(chosen: np.ndarray) -> list[Tensor]:
        arrays = chosen.sum(1), np.argsort(~chosen, axis=1, kind="stable")
        return [device.send(torch.tensor(array[None, None], dtype=torch.int32)) for array in arrays]

    first = device.send(torch.tensor(starts, dtype=torch.int32))

    def allowed(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= first[query])

    (counts, indices), (full_counts, full_indices) = listed(reached & ~full), listed(full)
    return BlockMask.from_kv_blocks(counts, indices, full_counts, full_indices, BLOCK, allowed, (total, total))
