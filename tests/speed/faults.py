"""Models that are hard to check, and faults to plant in a tuned path."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hf_clm
from hf_clm.data.sampling.workload import Workload
from hf_clm.speed import attention, startup_check
from hf_clm.speed.precision import precision_of
from hf_clm.speed.probe import Probe
from tests import support

PRECISIONS = {"fp32": {}, "bf16": {"bf16": True}, "fp16": {"fp16": True}}
RAGGED = Workload(length=24, typical_length=12, steps=1)


def ill_conditioned(kind, **changes):
    """Like a trained model, it has sharp attention, confident logits and a few channels far above the others."""
    model = support.tiny_model(kind, num_hidden_layers=3, **changes)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.2)
            elif parameter.dim() == 2:
                makes_attention_scores = any(layer in name for layer in ("q_proj", "k_proj", "c_attn"))
                parameter.normal_(std=1.0 if makes_attention_scores else 0.3)
        model.get_input_embeddings().weight[:, :2] *= 12 if kind == "llama" else 4
    return model


def arguments(precision, **given):
    return hf_clm.ClmTrainingArguments(
        "out", use_cpu=True, per_device_train_batch_size=2, **PRECISIONS[precision], **given
    )


def probe_for(model, args, workload=RAGGED):
    setup = support.setup_for(model, args, workload)
    return Probe(model, setup.device, precision_of(setup.recipe, setup.backend), workload)


def check(probe, objective):
    """As `tune` does."""
    if objective.compiled:
        startup_check.check_compiled(probe, objective)
    else:
        startup_check.check_eager(probe, objective)


@contextlib.contextmanager
def wrong_gradient(model, objective, name, change):
    """Only while the tuned path runs, and where that is compiled, only in compiled code."""
    compiled_modules = list(objective.compiled.forwards(model)) if objective.compiled else []

    def is_tuned():
        if compiled_modules:
            return "forward" in vars(compiled_modules[0])
        return model.config._attn_implementation == attention.NAME

    with model.get_parameter(name).register_hook(lambda gradient: change(gradient) if is_tuned() else gradient):
        yield


class QuickHalfMatmuls(TorchDispatchMode):
    """Most CPUs take minutes over half-precision matmuls. These round as a GPU's do, with sums in float32."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        aten = torch.ops.aten
        kwargs = dict(kwargs or {})
        kind = getattr(operation, "overloadpacket", None)
        if kind not in (aten.mm, aten.addmm, aten.bmm) or args[0].element_size() != 2:
            return operation(*args, **kwargs)
        out = kwargs.pop("out", None)
        result = kind(*(tensor.float() for tensor in args), **kwargs).to(args[0].dtype)
        return result if out is None else out.copy_(result)
