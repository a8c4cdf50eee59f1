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
from hf_clm.speed.attention import Options, Segments
from hf_clm.speed.layout import HostBatch, Inputs, Padding, round_up
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning
from hf_clm.speed.speed_ups import no_mask
from hf_clm.system import internals
from hf_clm.system.device import Device

BLOCK = 128  # tokens


class FlexAttention(SpeedUp):
    name = "flex attention"
    why_idle = no_mask.NEEDS_OWN_MASKS

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        if not setup.device.flex_attention or has_attention_dropout(setup.config):
            return False
        return no_mask.may_arrange_documents(tuning) and (setup.workload.ragged or setup.workload.isolated)

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_documents_arranged(arrange)

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "no padding through flex attention" if setup.workload.ragged else "documents isolated by flex attention"


def arrange(batch: HostBatch, padding: Padding, device: Device) -> tuple[Inputs, Tensor]:
    lengths, kept = batch.documents()
    total = padding.token_count(sum(lengths))
    total = max(2 * BLOCK, round_up(total, BLOCK))  # A single block would be compiled as a case of its own.
    inputs, targets = batch.in_one_row(kept, total)
    lengths += [1] * (total - sum(lengths))  # Each token of padding attends to itself alone.
    return {**inputs, "segments": Blocks(block_mask(lengths, device))}, targets


@dataclass
class Blocks(Segments):
    mask: BlockMask

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        usage.mark(FlexAttention.name)
        # Rotary embeddings leave these two in float32.
        query = query.to(value.dtype)
        key = key.to(value.dtype)
        scale = options.get("scaling")
        grouped = query.shape[1] != key.shape[1]  # Several query heads share each key head.
        if torch.compiler.is_compiling():
            output = flex_attention(query, key, value, block_mask=self.mask, scale=scale, enable_gqa=grouped)
        else:
            query, key, value = map(_requiring_gradient, (query, key, value))
            with internals.tracing_settings():
                output = _compiled_alone()(query, key, value, block_mask=self.mask, scale=scale, enable_gqa=grouped)
        assert isinstance(output, Tensor)
        return output.transpose(1, 2).contiguous()


def _requiring_gradient(tensor: Tensor) -> Tensor:
    """Under LoRA, which inputs need a gradient differs by layer, and each combination would be compiled."""
    return tensor.detach().requires_grad_() if torch.is_grad_enabled() and not tensor.requires_grad else tensor


@cache
def _compiled_alone() -> Callable:
    """Uncompiled, flex attention would hold all the scores."""
    return usage.Compiler(FlexAttention.name, dynamic=True).compile(flex_attention)


def block_mask(lengths: list[int], device: Device) -> BlockMask:
    """Which blocks attend to which follows from the lengths, so no mask of tokens × tokens is ever formed."""
    total = sum(lengths)
    # For each token, where its document starts. Those that fill the last block up are documents of their own.
    starts = np.repeat(np.cumsum(lengths) - lengths, lengths)
    starts = np.append(starts, np.arange(total, round_up(total, BLOCK)))
    blocks = np.arange(len(starts) // BLOCK)
    query_block = blocks[:, None]
    key_block = blocks[None, :]
    start_of_first_query = starts[::BLOCK, None]
    start_of_last_query = starts[BLOCK - 1 :: BLOCK, None]
    some_attend = (key_block <= query_block) & (key_block >= start_of_first_query // BLOCK)
    all_attend = (key_block < query_block) & (key_block * BLOCK >= start_of_last_query)

    starts_on_device = _send(starts, device)

    def may_attend(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= starts_on_device[query])

    partial_counts, partial_indices = _counts_and_indices(some_attend & ~all_attend, device)
    full_counts, full_indices = _counts_and_indices(all_attend, device)
    return BlockMask.from_kv_blocks(
        kv_num_blocks=partial_counts,
        kv_indices=partial_indices,
        full_kv_num_blocks=full_counts,
        full_kv_indices=full_indices,
        BLOCK_SIZE=BLOCK,
        mask_mod=may_attend,
        seq_lengths=(total, total),
    )


def _counts_and_indices(is_chosen: np.ndarray, device: Device) -> tuple[Tensor, Tensor]:
    """As BlockMask wants them: how many key blocks each query block has, and their indices ahead of the others'."""
    counts = is_chosen.sum(1)
    indices = np.argsort(~is_chosen, axis=1, kind="stable")
    return _send(counts[None, None], device), _send(indices[None, None], device)


def _send(values: np.ndarray, device: Device) -> Tensor:
    return device.send(torch.tensor(values, dtype=torch.int32))
