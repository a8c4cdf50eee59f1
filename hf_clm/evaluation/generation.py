"""What generating needs of a model that is set up for training."""

from torch import nn

from hf_clm.model.anatomy import has_auxiliary_loss, language_model


def without_auxiliary_loss(model: nn.Module) -> dict[str, bool]:
    """Options for `generate`. A mixture of experts would compute its loss for balance, which fails with a cache."""
    return {"output_router_logits": False} if has_auxiliary_loss(language_model(model).config) else {}
