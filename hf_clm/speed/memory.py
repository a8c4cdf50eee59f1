"""How much memory a run needs on each device, found without weights by tracing a pass over fake tensors."""

import copy
import dataclasses
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_clm.config import deepspeed_file
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.model.anatomy import blocks, has_attention_dropout, language_model, parameter_count, vocabulary_size
from hf_clm.model.skeleton import empty_model
from hf_clm.speed.head_loss import Head
from hf_clm.speed.layout import Pass
from hf_clm.speed.objective import Objective
from hf_clm.speed.passes import Passes
from hf_clm.speed.precision import precision_of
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


def state_memory(
    model: nn.Module,
    args: ClmTrainingArguments,
    backend: str | None = None,
    ranks: int | None = None,
    whole_gradients: bool = False,
) -> Memory:
    """What does not depend on the batch. With `whole_gradients`, FSDP2 sums a step's passes before it shards them."""
    backend, ranks = backend or args.backend, ranks or args.processes
    total, trained = parameter_count(model), parameter_count(model, trainable=True)
    size = next(model.parameters()).element_size()
    state = next((n for fragment, n in _STATE_BYTES if fragment in str(args.optim).lower()), 2 * size)
    stage = {"ZeRO-1": 1, "ZeRO-2": 2, "ZeRO-3": 3, "FSDP2": 3}.get(backend, 0)
    if args.deepspeed and (args.bf16 or args.fp16):
        size, state = 2, state + 4  # DeepSpeed casts the module and keeps float32 copies with the optimizer
    weights, gradients = total * size / (ranks if stage == 3 else 1), trained * size / (ranks if stage >= 2 else 1)
    optimizer = trained * state / (ranks if stage else 1)
    if backend == "DDP" and ranks > 1:
        gradients *= 2  # DDP's buckets
    if backend == "FSDP2" and whole_gradients:
        gradients = trained * 4
    if args.deepspeed and not args.hardware.is_cpu:
        weights *= not (stage == 3 and deepspeed_file.offloads(args.deepspeed, "param"))
        optimizer *= not deepspeed_file.offloads(args.deepspeed, "optimizer")
    if stage == 3:  # the embeddings and two blocks are whole at a time
        block = max((parameter_count(block) for block in blocks(model)), default=0)
        weights += min(total, total - sum(map(parameter_count, blocks(model))) + 2 * block) * size
    loaded = 0 if next(model.parameters()).is_meta else total * size
    return Memory(weights, gradients, optimizer, runtime=args.hardware.runtime_memory(loaded))


def estimate(objective: Objective, args: ClmTrainingArguments, length: int, passes: Passes) -> Memory:
    activations = activation_memory(objective, args, passes.size, length, passes.recompute)
    accumulates = passes.size < args.global_batch // args.processes
    state = state_memory(objective.model, args, whole_gradients=accumulates and not passes.shard_gradients)
    return dataclasses.replace(state, activations=activations, runtime=state.runtime + SLACK * activations)


def activation_memory(
    objective: Objective, args: ClmTrainingArguments, rows: int, length: int, recompute: bool
) -> float:
    """The peak of one forward and backward, above the weights and their gradients."""
    try:
        return _traced(objective, args, rows, length, recompute)
    except Exception:  # routing by value, as experts do, cannot be traced without values
        return rough_activation_memory(objective, args, rows, length, recompute)


def rough_activation_memory(
    objective: Objective, args: ClmTrainingArguments, rows: int, length: int, recompute: bool
) -> float:
    """A formula that errs on the high side."""
    config = language_model(objective.model).config.get_text_config()
    vocabulary, width = config.vocab_size, config.hidden_size
    layers = max(1, len(blocks(objective.model)))
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * width
    per_layer = 14 * width + 5 * inner * (getattr(config, "num_experts_per_tok", 1) or 1)
    # On a CPU, only attention without dropout has a kernel that never holds all the scores.
    if not objective.layout.maskless or (objective.device.is_cpu and has_attention_dropout(config)):
        per_layer += 3 * length * getattr(config, "num_attention_heads", 0)
    tokens, size = rows * length, 3 if args.compute_dtype else 4
    body = tokens * (per_layer + layers * width if recompute else per_layer * layers) * size
    per_id = min(tokens, objective.head.rows(vocabulary)) * 8 if objective.head else tokens * 14
    return body + (per_id + 8 * width) * vocabulary


def _traced(objective: Objective, args: ClmTrainingArguments, rows: int, length: int, recompute: bool) -> float:
    real, device = language_model(objective.model), objective.device
    precision = precision_of(args, device)
    frozen = parameter_count(objective.model, trainable=True) < parameter_count(objective.model) / 2
    model = empty_model(copy.deepcopy(real.config), precision.weights or next(real.parameters()).dtype, type(real))
    with internals.fake_tensors():
        _fill(model, device.place, trainable=not frozen)
        if frozen:
            model.enable_input_require_grads()
        if recompute:
            model.activation_checkpointing_enable()
        traced = Objective(model, device, objective.head and _plain_twin(objective.head, vocabulary_size(model)))
        ids = torch.zeros(rows, length, dtype=torch.long, device=device.place)
        batch = Pass({"input_ids": ids}, ids.flatten(), None, objective.layout.maskless, 0, 0)
        accumulates = args.gradient_accumulation_steps * args.per_device_train_batch_size > rows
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
