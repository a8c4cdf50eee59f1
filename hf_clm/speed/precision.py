"""The types that a pass computes in."""

from dataclasses import dataclass

import torch

from hf_clm.backends.backend import Backend
from hf_clm.config.recipe import Recipe


@dataclass(frozen=True)
class Precision:
    weights: torch.dtype | None = None  # The weights are cast to this. None leaves them as they are.
    autocast: torch.dtype | None = None
    tf32: bool = False


FLOAT32 = Precision(weights=torch.float32)


def precision_of(recipe: Recipe, backend: Backend) -> Precision:
    if backend.casts_weights:
        return Precision(weights=recipe.compute_dtype, tf32=recipe.device.uses_tf32())
    return Precision(autocast=recipe.compute_dtype, tf32=recipe.device.uses_tf32())
