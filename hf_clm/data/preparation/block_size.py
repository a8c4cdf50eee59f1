"""Whether a source is packed, and how long its samples may be."""

from transformers import PreTrainedConfig

from hf_clm.config.arguments import DataArguments
from hf_clm.data.reading.discovery import Source
from hf_clm.data.reading.rows import IDS, TEXT
from hf_clm.data.sampling.packing import Packing
from hf_clm.errors import UserError
from hf_clm.model.anatomy import context_length

_DEFAULT_BLOCK_SIZE = 1024
_NO_LIMIT = 2**31


def check_block_size(block_size: int | None, config: PreTrainedConfig) -> None:
    context = context_length(config)
    if block_size and context and block_size > context:
        raise UserError(
            f"block_size {block_size} is longer than the model's context of {context}. "
            f"Set block_size to {context} or less."
        )


def packing_of(source: Source, options: DataArguments, config: PreTrainedConfig) -> Packing:
    packed = options.packing
    if packed is None:
        packed = source.reading.kind == TEXT
    return Packing(
        block_size=options.block_size or _default_block_size(source, packed, context_length(config)),
        packed=packed,
        isolate_documents=options.isolate_documents,
    )


def _default_block_size(source: Source, packed: bool, context: int | None) -> int:
    if packed:
        return min(_DEFAULT_BLOCK_SIZE, context or _DEFAULT_BLOCK_SIZE)
    if context:
        return context
    # The model states no context. Whoever made rows of ids has chosen their lengths, so we do not cut them.
    return _NO_LIMIT if source.reading.kind == IDS else _DEFAULT_BLOCK_SIZE
