"""A layer in 4 or 8 bits dequantizes its weight and multiplies as a plain layer does.

Under autocast, bitsandbytes' own layers return float32, which doubles the activations after them. Its 8-bit ones also
round their inputs to 8 bits, by outlier columns that the host must wait for and that depend on the rest of the batch.
"""

from types import MethodType

from torch import Tensor, nn

from hf_clm.model.quantization import QuantizedLayer
from hf_clm.speed import usage
from hf_clm.speed.objective import Forwards
from hf_clm.speed.quantized_weight import QuantizedWeight, served_layers, settle_scales
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning, Unavailable
from hf_clm.system.device import autocast_dtype_at


class QuantizedLayers(SpeedUp):
    name = "dequantizing for each matmul"

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        return setup.args.fast and setup.is_quantized

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        if setup.recipe.compute_dtype is None:
            for layer in served_layers(setup.model):
                own_dtype = getattr(layer, "compute_dtype", None) or setup.weights_dtype
                if own_dtype.itemsize < setup.weights_dtype.itemsize:
                    raise Unavailable(
                        f"the quantized layers compute in {own_dtype}, and the rest of the model does not"
                    )
        return tuning.with_faster_layers(forwards)

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "weights dequantized for each matmul"


def are_left_to_bitsandbytes(tuning: Tuning, setup: Setup) -> bool:
    return setup.is_quantized and forwards not in tuning.objective.faster_layers


def forwards(model: nn.Module) -> Forwards:
    layers = served_layers(model)
    for layer in layers:
        settle_scales(layer)
    return {layer: MethodType(_forward, layer) for layer in layers}


def _forward(layer: QuantizedLayer, inputs: Tensor) -> Tensor:
    usage.mark(QuantizedLayers.name)
    dtype = autocast_dtype_at(inputs.device) or inputs.dtype
    output = QuantizedWeight.of(layer).linear(inputs.to(dtype))
    return output if layer.bias is None else output + layer.bias.to(dtype)
