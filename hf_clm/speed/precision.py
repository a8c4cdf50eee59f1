"""The types that a pass computes in."""

import dataclasses
from dataclasses import dataclass

import torch
from accelerate import Accelerator

from hf_clm.config import deepspeed_file
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.system.device import Device


@dataclass(frozen=True)
class Precision:
    weights: torch.dtype | None = None  # what the weights are cast to; None leaves them as they are
    autocast: torch.dtype | None = None
    tf32: bool = False


FLOAT32 = Precision(weights=torch.float32)


def precision_of(args: ClmTrainingArguments, device: Device) -> Precision:
    """FSDP2, and DeepSpeed in its own half-precision modes, cast the weights in place of using autocast."""
    casts = args.backend != "DDP" and not (args.deepspeed and deepspeed_file.autocast_dtype(args.deepspeed))
    if casts:
        return Precision(weights=args.compute_dtype, tf32=device.uses_tf32())
    return Precision(autocast=args.compute_dtype, tf32=device.uses_tf32())


def reduce_in_float32(accelerator: Accelerator) -> None:
    """Left alone, FSDP2 sums the gradients of all ranks and passes in the type that it computes in."""
    if plugin := getattr(accelerator.state, "fsdp_plugin", None):
        from torch.distributed.fsdp import MixedPrecisionPolicy

        policy = plugin.mixed_precision_policy or MixedPrecisionPolicy()
        plugin.mixed_precision_policy = dataclasses.replace(policy, reduce_dtype=torch.float32)
