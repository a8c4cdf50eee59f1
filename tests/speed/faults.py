"""Models that are hard to check, and faults to plant in a tuned path."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hf_clm
from hf_clm.data.sampling.workload import Workload
from hf_clm.speed import startup_check
from hf_clm.speed.precision import precision_of
from hf_clm.speed.probe import Probe
from hf_clm.speed.tuning import expected_tuning
from tests import support

PRECISIONS = {"fp32": {}, "bf16": {"bf16": True}, "fp16": {"fp16": True}}
RAGGED = Workload(24, 12, steps=1)


def ill_conditioned(kind, **changes):
    """Like a trained model, it has sharp attention, confident logits and a few channels far above the others."""
    model = support.tiny_model(kind, num_hidden_layers=3, **changes)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.2)
            elif parameter.dim() == 2:
                parameter.normal_(std=1.0 if any(part in name for part in ("q_proj", "k_proj", "c_attn")) else 0.3)
        model.get_input_embeddings().weight[:, :2] *= 12 if kind == "llama" else 4
    return model


def arguments(precision, **given):
    return hf_clm.ClmTrainingArguments(
        "out", use_cpu=True, per_device_train_batch_size=2, **PRECISIONS[precision], **given
    )


def path_and_check(model, args, work=RAGGED):
    """The tuned path that the run would try, and a function that checks one as `tune` does."""
    setup = support.setup_for(model, args, work)
    objective = expected_tuning(setup).objective
    probe = Probe(model, setup.device, precision_of(setup.recipe, setup.backend), work)
    check = startup_check.check_compiled if objective.compiled else startup_check.check_eager
    return objective, lambda path: check(probe, path), probe


@contextlib.contextmanager
def wrong_gradient(model, objective, name, change):
    """Only while the tuned path runs, and where that is compiled, only in compiled code."""
    units = list(objective.compiled.forwards(model)) if objective.compiled else []

    def is_tuned():
        return "forward" in vars(units[0]) if units else model.config._attn_implementation == "hf_clm_causal"

    with model.get_parameter(name).register_hook(lambda gradient: change(gradient) if is_tuned() else gradient):
        yield


class QuickHalfMatmuls(TorchDispatchMode):
    """Most CPUs take minutes over them. This rounds as a GPU does: half precision in and out, and float32 sums."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        aten, kwargs = torch.ops.aten, dict(kwargs or {})
        kind = getattr(operation, "overloadpacket", None)
        if kind not in (aten.mm, aten.addmm, aten.bmm) or args[0].element_size() != 2:
            return operation(*args, **kwargs)
        out = kwargs.pop("out", None)
        result = kind(*(tensor.float() for tensor in args), **kwargs).to(args[0].dtype)
        return result if out is None else out.copy_(result)
