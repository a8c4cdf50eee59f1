"""How much memory a run needs on each device, found without weights by tracing a pass over fake tensors."""

import copy
import dataclasses
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hf_clm.backends.backend import ModelSize, StateBytes
from hf_clm.model.anatomy import (
    blocks,
    has_adapters,
    has_attention_dropout,
    has_dropout,
    language_model,
    parameter_count,
    size_of,
    vocabulary_size,
)
from hf_clm.model.dequantizing import plain_skeleton_of
from hf_clm.model.quantization import quantized_layers
from hf_clm.model.skeleton import empty_model
from hf_clm.model.twin import weightless_twin_of
from hf_clm.speed.head_loss import Head
from hf_clm.speed.layout import LaidOutBatch
from hf_clm.speed.micro_batches import MicroBatchPlan
from hf_clm.speed.objective import Objective
from hf_clm.speed.precision import precision_of
from hf_clm.speed.quantized_size import bits_by_weight
from hf_clm.speed.speed_up import Setup
from hf_clm.system import internals

SLACK = 0.25  # The allocator holds on to freed blocks worth this share of the activations.
# An optimizer's state for each weight. The first entry that its name contains counts.
_OPTIMIZER_BYTES = {"4bit": 1, "8bit": 2, "sgd": 0, "adafactor": 0.1, "lion": 4, "muon": 5}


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


def estimate(objective: Objective, setup: Setup, plan: MicroBatchPlan) -> Memory:
    activations = activation_memory(objective, setup, plan.size, recompute=plan.recompute)
    state = state_memory(setup, whole_gradients=plan.size < setup.share and not plan.shard_gradients)
    return dataclasses.replace(state, activations=activations, runtime=state.runtime + SLACK * activations)


def state_memory(setup: Setup, *, whole_gradients: bool = False) -> Memory:
    """What does not depend on the batch. With `whole_gradients`, they are summed over a step and only then sharded."""
    model = setup.model
    quantized = quantized_weights(setup)
    plain = [parameter for name, parameter in model.named_parameters() if name not in quantized.names]
    trained = [parameter for parameter in plain if parameter.requires_grad]
    plain_count = sum(map(size_of, plain))
    block_sizes = [parameter_count(block) for block in blocks(model)]
    outside_blocks = parameter_count(model) - sum(block_sizes)

    def state_bytes(bytes_per_weight: float) -> StateBytes:
        size = ModelSize(
            parameters=plain_count,
            trained=sum(map(size_of, trained)),
            # A sharding backend holds the embeddings whole, with the block that runs and the next one.
            gathered=min(plain_count, outside_blocks + 2 * max(block_sizes, default=0)),
            bytes_per_weight=bytes_per_weight,
            optimizer_bytes_per_weight=_optimizer_bytes(str(setup.args.optim), bytes_per_weight),
        )
        return setup.backend.state_bytes(size, setup.recipe.processes, whole_gradients=whole_gradients)

    # Adapters are float32 whatever their base is.
    of_all = state_bytes(_mean_bytes(plain))
    of_trained = state_bytes(_mean_bytes(trained))
    loaded_bytes = 0 if plain[0].is_meta else plain_count * _mean_bytes(plain) + quantized.bytes
    return Memory(
        weights=of_all.weights + quantized.bytes,
        gradients=of_trained.gradients,
        optimizer=of_trained.optimizer,
        runtime=setup.device.runtime_memory(loaded_bytes),
    )


def _mean_bytes(parameters: list[nn.Parameter]) -> float:
    total = sum(size_of(parameter) * parameter.element_size() for parameter in parameters)
    return total / max(1, sum(map(size_of, parameters)))


class QuantizedWeights(NamedTuple):
    names: set[str]
    bytes: float
    largest: int  # the number of values in the largest one


def quantized_weights(setup: Setup) -> QuantizedWeights:
    bits = bits_by_weight(setup.model, setup.planned_bits)
    sizes = {name: size_of(parameter) for name, parameter in setup.model.named_parameters() if name in bits}
    return QuantizedWeights(
        names=set(sizes),
        bytes=sum(size * bits[name] / 8 for name, size in sizes.items()),
        largest=max(sizes.values(), default=0),
    )


def _optimizer_bytes(name: str, bytes_per_weight: float) -> float:
    for fragment, state_bytes in _OPTIMIZER_BYTES.items():
        if fragment in name.lower():
            return state_bytes
    return 2 * bytes_per_weight  # Adam keeps two moments.


def activation_memory(objective: Objective, setup: Setup, rows: int, recompute: bool) -> float:
    """The peak of one forward and backward, above the weights and their gradients."""
    try:
        return _traced_activation_memory(objective, setup, rows, recompute=recompute)
    except Exception:  # A model that routes by value, as a mixture of experts does, cannot be traced without values.
        return rough_activation_memory(objective, setup, rows, recompute=recompute)


def rough_activation_memory(objective: Objective, setup: Setup, rows: int, *, recompute: bool) -> float:
    """A formula that errs on the high side."""
    config = language_model(objective.model).config.get_text_config()
    width = config.hidden_size
    inner_width = getattr(config, "intermediate_size", None)
    if not isinstance(inner_width, int):
        inner_width = 4 * width
    active_experts = getattr(config, "num_experts_per_tok", 1) or 1
    block_count = max(1, len(blocks(objective.model)))
    tokens = rows * setup.workload.length

    # These count the numbers that backward needs for each token.
    per_block = 14 * width + 5 * inner_width * active_experts
    per_block += _copies_that_adapters_keep(objective.model) * (7 * width + 2 * inner_width)
    # On a CPU, only attention without dropout has a kernel that never holds all the scores.
    if not objective.layout.maskless or (objective.device.is_cpu and has_attention_dropout(config)):
        per_block += 3 * setup.workload.length * getattr(config, "num_attention_heads", 0)
    # With recomputing, only the block that runs keeps more than its input.
    per_token = per_block + block_count * width if recompute else per_block * block_count
    bytes_per_number = 3 if setup.recipe.compute_dtype else 4  # Autocast leaves some in float32.
    body_bytes = tokens * per_token * bytes_per_number

    if objective.head:
        logit_bytes = 8 * min(tokens, objective.head.chunk_size(config.vocab_size)) * config.vocab_size
    else:
        logit_bytes = 14 * tokens * config.vocab_size
    head_weight_bytes = 8 * width * config.vocab_size
    return body_bytes + logit_bytes + head_weight_bytes


def _copies_that_adapters_keep(model: nn.Module) -> int:
    """Of their layers' inputs or outputs. Dropout keeps its result and its mask, and DoRA the layer's output."""
    if not has_adapters(model):
        return 0
    copies = 2 if has_dropout(model) else 0
    has_dora = any("lora_magnitude_vector" in name for name, _ in model.named_parameters())
    return copies + 2 if has_dora else copies


def _traced_activation_memory(objective: Objective, setup: Setup, rows: int, *, recompute: bool) -> float:
    device = objective.device
    precision = precision_of(setup.recipe, setup.backend)
    accumulates = setup.share > rows
    model = _weightless_copy(setup.model, precision.weights)
    head = _traceable_head(objective.head, vocabulary_size(model)) if objective.head else None
    quantized = quantized_weights(setup)
    own_weights = {internals.stored_name(name): weight for name, weight in setup.model.named_parameters()}
    trained = {name for name, weight in own_weights.items() if weight.requires_grad} - quantized.names
    # A quantized weight is in the matmul's type only while it is used, so no cast of it may count as an activation.
    matmul_dtype = precision.autocast or precision.weights or setup.weights_dtype
    with internals.fake_tensors():
        _give_fake_tensors(model, device.place, trained=trained, dtypes=dict.fromkeys(quantized.names, matmul_dtype))
        if recompute:
            language_model(model).activation_checkpointing_enable()
        for parameter in model.parameters():
            if parameter.requires_grad and accumulates:
                parameter.grad = torch.empty_like(parameter)
        ids = torch.zeros(rows, setup.workload.length, dtype=torch.long, device=device.place)
        batch = LaidOutBatch(
            inputs={"input_ids": ids},
            targets=ids.flatten(),
            target_positions=None,
            maskless=objective.layout.maskless,
            predicted=0,
        )
        traced = Objective(model, device, head, faster_layers=objective.faster_layers)
        with _StorageCounter() as counter, traced.active(batch.maskless):
            with device.autocast(precision.autocast):
                loss = traced.loss(model.train(), batch)
            loss.backward()
    peak_bytes = counter.peak_bytes + quantized.largest * matmul_dtype.itemsize
    if accumulates:
        return peak_bytes
    # The pass has created the gradients, which `state_memory` counts.
    gradient_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    return max(0, peak_bytes - gradient_bytes)


def _weightless_copy(model: nn.Module, dtype: torch.dtype | None) -> nn.Module:
    """With its adapters, and with plain layers for quantized ones. Without a `dtype`, the weights keep theirs."""
    if quantized_layers(model):
        twin = plain_skeleton_of(model)
    elif has_adapters(model):
        twin = weightless_twin_of(model)
    else:
        base = language_model(model)
        twin = empty_model(copy.deepcopy(base.config), next(base.parameters()).dtype, type(base))
    return nn.Module.to(twin, dtype) if dtype else twin


def _traceable_head(head: Head, vocabulary: int) -> Head:
    """A plain head, which runs on fake tensors, that holds as much as this one."""
    chunk = head.chunk_size(vocabulary)
    if head.device.triton and head.dtype:
        chunk //= 3  # The kernel makes no float32 copy of its logits, so it takes 2 bytes for each in place of 6.
    return Head(head.device, dtype=head.dtype, chunk=chunk)


def _give_fake_tensors(
    model: nn.Module, place: torch.device, *, trained: set[str], dtypes: dict[str, torch.dtype]
) -> None:
    """Swap meta tensors for fake ones on the device, keeping tied weights tied. `dtypes` has some new types."""
    fakes = {buffer: torch.empty(buffer.shape, dtype=buffer.dtype, device=place) for buffer in model.buffers()}
    for name, weight in model.named_parameters():
        fake = torch.empty(weight.shape, dtype=dtypes.get(name, weight.dtype), device=place)
        fakes[weight] = nn.Parameter(fake, requires_grad=name in trained)
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            setattr(module, name, fakes[tensor])


class _StorageCounter(internals.DispatchMode):  # type: ignore[misc, valid-type]
    """Follows the bytes of the storages that operations create."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = 0
        self.peak_bytes = 0
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(
        self, operation: Callable[..., object], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        result = operation(*args, **(kwargs or {}))
        for argument in args:  # A result that is a view of an argument takes no new memory.
            if isinstance(argument, Tensor):
                self._seen.add(argument.untyped_storage())
        outputs = result if isinstance(result, tuple | list) else [result]
        for output in outputs:
            if isinstance(output, Tensor):
                self._count(output.untyped_storage())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._seen:
            self._seen.add(storage)
            self.live_bytes += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size: int) -> None:
        self.live_bytes -= size
