"""Float8 matmuls in the blocks, through torchao. Weights and exports keep their type."""

from torch import nn

from hf_clm.errors import UserError, first_line
from hf_clm.model.anatomy import blocks, float8_layers
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning
from hf_clm.system.device import Device


class Fp8(SpeedUp):
    name = "fp8"
    why_idle = "something replaced its layers"

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        return bool(setup.args.fp8)

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        """It changes the result, and was asked for, so a failure ends the run."""
        emulate = setup.args.fp8 == "emulate"
        try:
            if setup.probe:
                setup.probe.keep_float32_references()
                _convert(setup.probe.model, emulate=emulate)
            _convert(setup.model, emulate=emulate)
        except UserError:
            raise
        except Exception as error:  # torchao raises errors of many kinds.
            raise UserError(f"fp8 cannot be set up: {first_line(error)}. Remove it.") from error
        return tuning

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return f"fp8 in {len(float8_layers(setup.model))} layers"

    def ran(self, tuning: Tuning, reported: set[str]) -> bool:
        return bool(float8_layers(tuning.objective.model))  # Such a layer has no other way to compute.


def check_device(device: Device, emulate: bool) -> None:
    if not emulate and not device.fp8:
        raise UserError("fp8 needs an NVIDIA GPU of compute capability 8.9 or later. Remove it, or set fp8: emulate.")


def _convert(model: nn.Module, *, emulate: bool) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def suits(layer: nn.Module, name: str = "") -> bool:
        return type(layer) is nn.Linear and layer.in_features % 16 == 0 and layer.out_features % 16 == 0

    config = Float8LinearConfig(emulate=emulate, pad_inner_dim=True)
    for block in blocks(model):
        convert_to_float8_training(block, module_filter_fn=suits, config=config)
    if not float8_layers(model):
        raise UserError("fp8 found no nn.Linear layers whose sides are multiples of 16 (GPT-2 has none). Remove it.")
