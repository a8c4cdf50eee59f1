"""How much memory a run needs on each device, found without weights by tracing a pass over fake tensors."""

import copy
import dataclasses
import weakref
from collections.abc import Callable
from dataclasses import dataclass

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
    total = parameter_count(model)
    first_weight = next(model.parameters())
    bytes_per_weight = first_weight.element_size()
    block_sizes = [parameter_count(block) for block in blocks(model)]
    outside_blocks = total - sum(block_sizes)
    size = ModelSize(
        parameters=total,
        trained=parameter_count(model, trainable=True),
        # A sharding backend holds the embeddings whole, with the block that runs and the next one.
        gathered=min(total, outside_blocks + 2 * max(block_sizes, default=0)),
        bytes_per_weight=bytes_per_weight,
        optimizer_bytes_per_weight=_optimizer_bytes(str(setup.args.optim), bytes_per_weight),
    )
    state = setup.backend.state_bytes(size, setup.recipe.processes, whole_gradients=whole_gradients)
    loaded_bytes = 0 if first_weight.is_meta else total * bytes_per_weight
    return Memory(state.weights, state.gradients, state.optimizer, runtime=setup.device.runtime_memory(loaded_bytes))


def _optimizer_bytes(name: str, bytes_per_weight: int) -> float:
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


def _traced_activation_memory(objective: Objective, setup: Setup, rows: int, *, recompute: bool) -> float:
    device = objective.device
    precision = precision_of(setup.recipe, setup.backend)
    mostly_frozen = parameter_count(objective.model, trainable=True) < parameter_count(objective.model) / 2
    accumulates = setup.share > rows
    real_model = language_model(objective.model)
    dtype = precision.weights or next(real_model.parameters()).dtype
    model = empty_model(copy.deepcopy(real_model.config), dtype, type(real_model))
    head = _traceable_head(objective.head, vocabulary_size(model)) if objective.head else None
    with internals.fake_tensors():
        _give_fake_tensors(model, device.place, trainable=not mostly_frozen)
        if mostly_frozen:
            model.enable_input_require_grads()
        if recompute:
            model.activation_checkpointing_enable()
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
        traced = Objective(model, device, head)
        with _StorageCounter() as counter, traced.active(batch.maskless):
            with device.autocast(precision.autocast):
                loss = traced.loss(model.train(), batch)
            loss.backward()
    if accumulates or mostly_frozen:
        return counter.peak_bytes
    # The pass has created the gradients, which `state_memory` counts.
    gradient_bytes = sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())
    return max(0, counter.peak_bytes - gradient_bytes)


def _traceable_head(head: Head, vocabulary: int) -> Head:
    """A plain head, which runs on fake tensors, that holds as much as this one."""
    chunk = head.chunk_size(vocabulary)
    if head.device.triton and head.dtype:
        chunk //= 3  # The kernel makes no float32 copy of its logits, so it takes 2 bytes for each in place of 6.
    return Head(head.device, dtype=head.dtype, chunk=chunk)


def _give_fake_tensors(model: nn.Module, place: torch.device, *, trainable: bool) -> None:
    """Swap meta tensors for fake ones on the device, keeping tied weights tied."""
    fakes: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if tensor not in fakes:
                fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=place)
                fakes[tensor] = nn.Parameter(fake, trainable) if isinstance(tensor, nn.Parameter) else fake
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
