"""Training with a GPU's decisions on tensors that lie on the CPU. `python -m tests.speed.rehearsal RUNS.json`.

What a CPU cannot do has a stand-in that keeps the rules of the real thing:

- Inductor is AOTAutograd alone, so Dynamo traces, guards and recompiles as it would.
- The outputs of a CUDA graph are overwritten when the next pass begins.
- The Triton kernel runs in its interpreter where a run asks for that, which is slow. Flex attention runs unfused.
- A value that came from the "device" is followed, and each read of one by the host is recorded.
"""

import contextlib
import dataclasses
import gc
import io
import json
import sys
import traceback
import weakref
from pathlib import Path

import accelerate
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.nn.attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import TrainerCallback

import hf_clm
from hf_clm.commands import check
from hf_clm.config.settings import from_python
from hf_clm.job.preparing import prepare_job
from hf_clm.report import page
from hf_clm.speed import usage
from hf_clm.speed.head_loss import Head
from hf_clm.speed.speed_ups.head_kernel import HeadKernel, KernelHead
from hf_clm.system import device, internals

CPU = torch.device("cpu")
GIB = 2**30
STEPS = 4
DEVICES = {
    "T4": dataclasses.replace(device.nvidia(CPU, "Tesla T4", (7, 5)), memory=15 * GIB),
    "A100": dataclasses.replace(device.nvidia(CPU, "NVIDIA A100-SXM4-40GB", (8, 0)), memory=40 * GIB),
    "H100": dataclasses.replace(device.nvidia(CPU, "NVIDIA H100 80GB HBM3", (9, 0)), memory=79 * GIB),
    "Apple": dataclasses.replace(device.apple(CPU, "2.12.0"), memory=12 * GIB),
}
aten = torch.ops.aten
READS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.unique_consecutive)
ATTENTIONS = ("_scaled_dot_product_flash_attention_for_cpu", "_safe_softmax", "flex_attention")  # in forward
TRITON_CROSS_ENTROPY = KernelHead.cross_entropy
storages_on_device = weakref.WeakSet()
graph_outputs = []


def tensors_in(values):
    return [value for value in tree_leaves(values) if type(value) in (torch.Tensor, torch.nn.Parameter)]


def is_on_device(values):
    return any(tensor.untyped_storage() in storages_on_device for tensor in tensors_in(values))


def name_of(operation, args):
    """Without its namespace and overload."""
    if "rng_state" in str(operation):  # Checkpointed code wraps each operation that may draw random numbers.
        operation = next((argument for argument in args[:2] if callable(argument)), operation)
    return str(operation).removeprefix("aten.").partition(".")[0]


def waits_for_the_device(operation, args):
    kind = getattr(operation, "overloadpacket", None)
    if kind is aten.index:  # With a mask as the index, the result's size depends on its values.
        return any(index.dtype == torch.bool and is_on_device(index) for index in tensors_in(args[1]))
    return kind in READS


class Observer(TorchDispatchMode):
    """Records the host's reads of the device, and how often attention runs."""

    supports_higher_order_operators = True
    active = None

    def __init__(self):
        super().__init__()
        self.reads = []
        self.attentions = 0
        self.reduced_dtypes = set()
        self.saw_float64 = False

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DTensor in types or AsyncCollectiveTensor in types:
            return NotImplemented  # It comes back as operations on the plain tensors within.
        result = operation(*args, **(kwargs or {}))
        if name_of(operation, args) in ATTENTIONS:
            self.attentions += 1
        if "reduce_scatter" in str(operation):
            self.reduced_dtypes |= {str(tensor.dtype) for tensor in tensors_in(args)}
        if is_on_device((args, kwargs)):
            if waits_for_the_device(operation, args):
                self.record_read()
            written = (args, kwargs) if result is None else result
            storages_on_device.update(tensor.untyped_storage() for tensor in tensors_in(written))
            if any(tensor.dtype == torch.float64 for tensor in tensors_in(result)):
                self.saw_float64 = True
        return result

    def record_read(self):
        """Under the name of the package that asked, or of our own file."""
        frames = [frame.filename for frame in traceback.extract_stack() if frame.filename != __file__]
        file = Path(next(name for name in reversed(frames) if "/torch/" not in name and not name.startswith("<")))
        if "site-packages" in file.parts:
            self.reads.append(file.parts[file.parts.index("site-packages") + 1])
        else:
            self.reads.append(file.name)


def observed(method):
    """For the reads that a CPU tensor serves without an operation."""

    def read(tensor, *args, **kwargs):
        if Observer.active and is_on_device(tensor):
            Observer.active.record_read()
        return method(tensor, *args, **kwargs)

    return read


def send(self, tensor):
    copy = tensor.clone()
    storages_on_device.add(copy.untyped_storage())
    return copy


def inductor(name, mode, dynamic, cuda_graphs):
    def compiler(graph, _):
        def run(*inputs):
            outputs = graph(*inputs)
            if cuda_graphs:
                given = {tensor.untyped_storage().data_ptr() for tensor in inputs if isinstance(tensor, torch.Tensor)}
                storages = [tensor.untyped_storage() for tensor in tensors_in(outputs)]
                graph_outputs.extend(storage for storage in storages if storage.data_ptr() not in given)
            return outputs

        return make_boxed_func(run)

    return aot_autograd(fw_compiler=compiler, partition_fn=min_cut_rematerialization_partition)


def overwrite_graph_outputs():
    while graph_outputs:
        graph_outputs.pop().fill_(255)  # These bytes are NaN in every floating type.


def plain_cross_entropy(head, *args, **kwargs):
    usage.mark(HeadKernel.name)
    return Head.cross_entropy(head, *args, **kwargs)


def with_loss_scaling(constructor):
    """accelerate gives a CPU no scaler."""

    def init(self, *args, **kwargs):
        constructor(self, *args, **kwargs)
        if self.state.mixed_precision == "fp16":
            self.native_amp = True
            self.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)

    return init


def as_on_the_device(step):
    def fused_adamw(*args, **kwargs):
        if device.describe(CPU).kind == "mps":  # Before torch 2.13, its kernel ignores these two.
            kwargs |= {"grad_scale": None, "found_inf": None}
        return step(*args, **kwargs)

    return fused_adamw


def install_stand_ins():
    internals.compile_backend = inductor
    torch.compiler.cudagraph_mark_step_begin = overwrite_graph_outputs
    flex_attention._validate_device = lambda *_: None
    device.Device.send = send
    accelerate.Accelerator.__init__ = with_loss_scaling(accelerate.Accelerator.__init__)
    torch._fused_adamw_ = as_on_the_device(torch._fused_adamw_)
    for name in ("tolist", "numpy", "cpu"):
        setattr(torch.Tensor, name, observed(getattr(torch.Tensor, name)))
    page.chart = lambda *_, **__: ""  # As in conftest.py, this only saves time.


class Watch(TrainerCallback):
    """Observes the steps after the first, and then ends the run."""

    def __init__(self):
        self.observer = Observer()
        self.gradient_bytes = 0

    def on_train_begin(self, args, state, control, **_):
        self.compiled_at_start = compilations()

    def on_substep_end(self, args, state, control, model, **_):
        if args.fsdp:
            self.gradient_bytes = max(self.gradient_bytes, fsdp_gradient_bytes(model))

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 1:
            Observer.active = self.observer.__enter__()
        if state.global_step == STEPS:
            self.observer.__exit__(None, None, None)
            Observer.active = None
            control.should_training_stop = True


def compilations():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def fsdp_gradient_bytes(model):
    total = 0
    states = {module._get_fsdp_state() for module in model.modules() if hasattr(module, "_get_fsdp_state")}
    groups = [state._fsdp_param_group for state in states if state._fsdp_param_group]
    for group in groups:
        for weight in group.fsdp_params:
            gradients = [weight.unsharded_accumulated_grad, weight._unsharded_param.grad]
            if weight.sharded_param.grad is not None:
                gradients.append(weight.sharded_param.grad.to_local())
            total += sum(gradient.nbytes for gradient in gradients if gradient is not None)
    return total


def rehearse(run):
    hardware = dataclasses.replace(DEVICES[run["device"]], **run["device_changes"])
    device.describe = lambda place: hardware
    KernelHead.cross_entropy = TRITON_CROSS_ENTROPY if run["interpret"] else plain_cross_entropy
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    watch = Watch()
    estimate = None
    if run["settings"].get("fsdp"):
        with contextlib.redirect_stdout(io.StringIO()):
            estimate = check.show_plan(prepare_job(from_python(run["settings"], {}, ()))).gradients
    trainer = hf_clm.train(run["settings"], callbacks=[watch])
    facts = {
        "plan": ", ".join(trainer.tuning.labels),
        "micro_batches": trainer.args.gradient_accumulation_steps,
        "compilations": compilations(),
        "compilations_in_steps": compilations() - watch.compiled_at_start,
        "graph_breaks": list(torch._dynamo.utils.counters["graph_break"]),
        "reads": watch.observer.reads,
        "attentions": watch.observer.attentions,
        "reduced_in": sorted(watch.observer.reduced_dtypes),
        "float64": watch.observer.saw_float64,
        "gradient_bytes": watch.gradient_bytes,
        "estimated_gradient_bytes": estimate,
    }
    if trainer.is_world_process_zero():
        Path(run["settings"]["output_dir"], "facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    gc.freeze()  # Otherwise each collection searches the libraries' millions of objects.
    install_stand_ins()
    for run in json.loads(Path(sys.argv[1]).read_text()):
        rehearse(run)
