"""NEFTune's noise at the strength that a stock Trainer gives it, however a pass is laid out."""

import math

from torch import Tensor, nn

from hf_clm.model.anatomy import language_model
from hf_clm.speed.layout import Pass


def scale_for_pass(model: nn.Module, alpha: float, batch: Pass, collated_length: int) -> None:
    """Trainer's hook divides alpha by the root of the length that it sees, which joining or padding rows changes."""
    ids = batch.inputs["input_ids"]
    assert isinstance(ids, Tensor)
    embeddings = language_model(model).get_input_embeddings()
    embeddings.neftune_noise_alpha = alpha * math.sqrt(ids.shape[1] / collated_length)
