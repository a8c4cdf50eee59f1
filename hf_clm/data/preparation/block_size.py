"""Whether a source is packed, how long its samples may be, and what becomes of longer rows."""

from transformers import PreTrainedConfig

from hf_clm.config.arguments import NO_LENGTH_LIMIT, DataArguments
from hf_clm.data.reading.discovery import Source
from hf_clm.data.reading.rows import IDS
from hf_clm.data.sampling.packing import SPLIT, TRUNCATE, Packing
from hf_clm.errors import UserError
from hf_clm.model.anatomy import context_length

_DEFAULT_BLOCK_SIZE = 1024


def check_block_size(block_size: int | None, config: PreTrainedConfig) -> None:
    context = context_length(config)
    if block_size and context and block_size > context:
        raise UserError(
            f"block_size {block_size} is longer than the model's context of {context}. "
            f"Set block_size to {context} or less."
        )


def packing_of(source: Source, options: DataArguments, config: PreTrainedConfig, like_trl: bool = False) -> Packing:
    whole = options.packing == "whole"
    packed = source.is_packed_by_default if options.packing is None else options.packing is True
    default_block_size = _default_block_size(
        source, fills_blocks=packed or whole, max_length=options.max_length, context=context_length(config)
    )
    return Packing(
        block_size=options.block_size or default_block_size,
        packed=packed,
        isolate_documents=options.isolate_documents,
        whole=whole,
        too_long=options.too_long or _default_too_long(source, packed),
        like_trl=like_trl,
    )


def _default_too_long(source: Source, packed: bool) -> str:
    if packed:  # Rows are cut wherever a block ends in any case, so there is no reason to lose any of them.
        return SPLIT
    return TRUNCATE if source.is_new_shape else SPLIT


def _default_block_size(source: Source, *, fills_blocks: bool, max_length: int | None, context: int | None) -> int:
    if max_length and not (fills_blocks and max_length == NO_LENGTH_LIMIT):
        return min(max_length, context or NO_LENGTH_LIMIT)
    if fills_blocks:
        return min(_DEFAULT_BLOCK_SIZE, context or _DEFAULT_BLOCK_SIZE)
    if context:
        return context
    # The model states no context. Whoever made rows of ids has chosen their lengths, so we do not cut them.
    return NO_LENGTH_LIMIT if source.reading.kind == IDS else _DEFAULT_BLOCK_SIZE
