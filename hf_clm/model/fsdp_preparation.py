"""Making a model with adapters fit for FSDP to shard."""

from torch import nn

from hf_clm.errors import UserError
from hf_clm.model.anatomy import has_tied_head, language_model
from hf_clm.model.merging import untie


def prepare_for_fsdp(model: nn.Module) -> None:
    """With modules_to_save on a tied head, accelerate sees no tie, and FSDP refuses the one that is hidden inside."""
    base = language_model(model)
    if base is model or has_tied_head(model):
        return
    untie(model, frozen_only=True)
    embedding_weights = set(base.get_input_embeddings().parameters())
    if not embedding_weights.isdisjoint(base.get_output_embeddings().parameters()):
        raise UserError(
            "fsdp cannot shard an adapter that the embeddings share with the head, as trainable tokens are. "
            "Remove fsdp, or use modules_to_save."
        )
