"""Matmuls through oneDNN, as 1×1 convolutions, which is torch's public way to it in float32 for backward too."""

from types import MethodType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_clm.model.anatomy import language_model
from hf_clm.speed import usage
from hf_clm.speed.objective import Forwards
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning

_SMALL_LAYER = 1 << 16  # weights; below this the call costs more than the matmul


class OneDnn(SpeedUp):
    name = "oneDNN"

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        float32 = setup.recipe.compute_dtype is None and next(setup.model.parameters()).dtype == torch.float32
        return setup.args.fast and setup.device.onednn and float32 and bool(forwards(setup.model))

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_objective(faster_layers=(*tuning.objective.faster_layers, forwards))

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "oneDNN matmuls"


def forwards(model: nn.Module) -> Forwards:
    head = language_model(model).get_output_embeddings()  # which is faster in tiles
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear and layer is not head]
    return {
        layer: MethodType(_forward, layer) for layer in layers if layer.in_features * layer.out_features >= _SMALL_LAYER
    }


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    usage.mark(OneDnn.name)
    image = _image(inputs.reshape(-1, inputs.shape[-1]).contiguous())
    return _rows(F.conv2d(image, weight[:, :, None, None], bias)).view(*inputs.shape[:-1], -1)


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return (linear if inputs.numel() else F.linear)(inputs, layer.weight, layer.bias)


def _image(rows: Tensor) -> Tensor:
    return rows.view(1, len(rows), 1, -1).permute(0, 3, 1, 2)


def _rows(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).reshape(image.shape[2], -1)
