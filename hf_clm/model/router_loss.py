"""The loss that balances a mixture of experts, which a model adds when its config asks for the routers' logits."""

from typing import Literal

from transformers import PreTrainedConfig

from hf_clm.errors import UserError


def turn_on(config: PreTrainedConfig, coefficient: Literal["auto"] | float | None) -> None:
    """None leaves the config as it is, and auto takes its own coefficient. One of 0 turns the loss off."""
    if coefficient is None:
        return
    text_config = config.get_text_config()
    if not hasattr(text_config, "output_router_logits"):
        if coefficient not in ("auto", 0):
            raise UserError(
                f"router_aux_loss_coef is for a mixture of experts, and {config.model_type} has no router. Remove it."
            )
        return
    if coefficient != "auto":
        text_config.router_aux_loss_coef = coefficient
    text_config.output_router_logits = bool(getattr(text_config, "router_aux_loss_coef", 0))
