"""How much memory a run needs on each device, found without weights by tracing a pass over fake tensors."""

import copy
import dataclasses
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_clm.backends.backend import ModelSize
from hf_clm.model.anatomy import blocks, has_attention_dropout, language_model, parameter_count, vocabulary_size
from hf_clm.model.skeleton import empty_model
from hf_clm.speed.head_loss import Head
from hf_clm.speed.layout import LaidOutBatch
from hf_clm.speed.micro_batches import MicroBatchPlan
from hf_clm.speed.objective import Objective
from hf_clm.speed.precision import precision_of
from hf_clm.speed.speed_up import Setup
from hf_clm.system import internals

SLACK = 0.25  # of the activations: freed blocks that the allocator holds on to
_STATE_BYTES = (("4bit", 1), ("8bit", 2), ("sgd", 0), ("adafactor", 0.1), ("lion", 4), ("muon", 5))


@dataclass(frozen=True)
class Memory:
    """Bytes on one device."""

    weights: float
    gradients: float
    optimizer: float
    activations: float = 0
    runtime: float = 0

    @property
    def total(self) -> float:
        return sum(dataclasses.astuple(self))


def state_memory(setup: Setup, *, whole_gradients: bool = False) -> Memory:
    """What does not depend on the batch. With `whole_gradients`, a step's passes are summed before they are sharded."""
    model = setup.model
    total = parameter_count(model)
    bytes_per_weight = next(model.parameters()).element_size()
    layer_sizes = [parameter_count(layer) for layer in blocks(model)]
    size = ModelSize(
        parameters=total,
        trained=parameter_count(model, trainable=True),
        gathered=min(
            total, total - sum(layer_sizes) + 2 * max(layer_sizes, default=0)
        ),  # the embeddings and two layers
        bytes_per_weight=bytes_per_weight,
        optimizer_bytes_per_weight=_optimizer_bytes(str(setup.args.optim), bytes_per_weight),
    )
    state = setup.backend.state_bytes(size, setup.recipe.processes, whole_gradients=whole_gradients)
    loaded = 0 if next(model.parameters()).is_meta else total * bytes_per_weight
    return Memory(state.weights, state.gradients, state.optimizer, runtime=setup.device.runtime_memory(loaded))


def _optimizer_bytes(name: str, bytes_per_weight: int) -> float:
    for fragment, state_bytes in _STATE_BYTES:
        if fragment in name.lower():
            return state_bytes
    return 2 * bytes_per_weight  # Adam's two moments


def estimate(objective: Objective, setup: Setup, passes: MicroBatchPlan) -> Memory:
    activations = activation_memory(objective, setup, passes.size, passes.recompute)
    state = state_memory(setup, whole_gradients=passes.size < setup.share and not passes.shard_gradients)
    return dataclasses.replace(state, activations=activations, runtime=state.runtime + SLACK * activations)


def activation_memory(objective: Objective, setup: Setup, rows: int, recompute: bool) -> float:
    """The peak of one forward and backward, above the weights and their gradients."""
    try:
        return _traced(objective, setup, rows, recompute)
    except Exception:  # routing by value, as experts do, cannot be traced without values
        return rough_activation_memory(objective, setup, rows, recompute)


def rough_activation_memory(objective: Objective, setup: Setup, rows: int, recompute: bool) -> float:
    """A formula that errs on the high side."""
    config = language_model(objective.model).config.get_text_config()
    length = setup.workload.length
    vocabulary, width = config.vocab_size, config.hidden_size
    layers = max(1, len(blocks(objective.model)))
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * width
    per_layer = 14 * width + 5 * inner * (getattr(config, "num_experts_per_tok", 1) or 1)
    # On a CPU, only attention without dropout has a kernel that never holds all the scores.
    if not objective.layout.maskless or (objective.device.is_cpu and has_attention_dropout(config)):
        per_layer += 3 * length * getattr(config, "num_attention_heads", 0)
    tokens, size = rows * length, 3 if setup.recipe.compute_dtype else 4
    body = tokens * (per_layer + layers * width if recompute else per_layer * layers) * size
    per_id = min(tokens, objective.head.rows(vocabulary)) * 8 if objective.head else tokens * 14
    return body + (per_id + 8 * width) * vocabulary


def _traced(objective: Objective, setup: Setup, rows: int, recompute: bool) -> float:
    real, device = language_model(objective.model), objective.device
    precision = precision_of(setup.recipe, setup.backend)
    frozen = parameter_count(objective.model, trainable=True) < parameter_count(objective.model) / 2
    model = empty_model(copy.deepcopy(real.config), precision.weights or next(real.parameters()).dtype, type(real))
    with internals.fake_tensors():
        _fill(model, device.place, trainable=not frozen)
        if frozen:
            model.enable_input_require_grads()
        if recompute:
            model.activation_checkpointing_enable()
        traced = Objective(model, device, objective.head and _plain_twin(objective.head, vocabulary_size(model)))
        ids = torch.zeros(rows, setup.workload.length, dtype=torch.long, device=device.place)
        batch = LaidOutBatch({"input_ids": ids}, ids.flatten(), None, objective.layout.maskless, 0)
        accumulates = setup.share > rows
        for parameter in model.parameters():
            parameter.grad = torch.empty_like(parameter) if parameter.requires_grad and accumulates else None
        with _Peak() as peak, traced.active(batch.maskless):
            with device.autocast(precision.autocast):
                loss = traced.loss(model.train(), batch)
            loss.backward()
    gradients = 0 if accumulates or frozen else sum(p.numel() * p.element_size() for p in model.parameters())
    return max(0, peak.highest - gradients)


def _plain_twin(head: Head, vocabulary: int) -> Head:
    """A head that runs on fake tensors, and holds as much: the kernel makes no float32 copy of its logits."""
    rows = head.rows(vocabulary)
    return Head(head.device, dtype=head.dtype, chunk=rows // 3 if head.device.triton and head.dtype else rows)


def _fill(model: nn.Module, device: torch.device, trainable: bool) -> None:
    """Swap meta tensors for fake ones on the device, keeping tied weights tied."""
    made: dict[int, tuple[Tensor, Tensor]] = {}
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if id(tensor) not in made:
                fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                made[id(tensor)] = tensor, nn.Parameter(fake, trainable) if isinstance(tensor, nn.Parameter) else fake
            setattr(module, name, made[id(tensor)][1])


class _Peak(internals.DispatchMode):  # type: ignore[misc, valid-type]
    """Follows the bytes of the storages that operations create."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.highest = 0
        self.seen: weakref.WeakSet = weakref.WeakSet()

    def __torch_dispatch__(self, operation: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        for tensor in args:
            if isinstance(tensor, Tensor):
                self.seen.add(tensor.untyped_storage())
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, Tensor) and (storage := tensor.untyped_storage()) not in self.seen:
                self.seen.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.highest = max(self.highest, self.live)
        return result

    def _free(self, size: int) -> None:
        self.live -= size
