"""The loss of one pass, as a sum over its tokens, on the model's own path or on the tuned one.

The tuned path changes a model only while a pass runs. The head's loss is computed inside the head module's call and
returned as the model's output, so DDP, ZeRO-3 and FSDP gather and reduce its weight as they would any other.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_clm.data.reading.rows import IGNORED
from hf_clm.model.anatomy import language_model
from hf_clm.speed import attention, usage
from hf_clm.speed.compiled_body import CompiledBody
from hf_clm.speed.head_loss import Head, head_loss, head_scores
from hf_clm.speed.layout import LaidOutBatch, Layout
from hf_clm.system import internals
from hf_clm.system.attributes import replaced
from hf_clm.system.device import Device

HEAD_LOSS = "the head loss"
# Stand-ins for modules' forward methods. Make them bound methods: Dynamo compiles again for each new partial.
Forwards = dict[nn.Module, Callable]


@dataclass(frozen=True)
class Objective:
    model: nn.Module
    device: Device
    head: Head | None = None
    layout: Layout = field(default_factory=Layout)
    auxiliary: bool = False  # the model adds a loss of its own, as a mixture of experts does
    label_smoothing: float = 0.0
    faster_layers: tuple[Callable[[nn.Module], Forwards], ...] = ()  # each finds its layers in a model
    compiled: CompiledBody | None = None  # for training only, since evaluation would compile it again

    @cached_property
    def _layer_forwards(self) -> Forwards:
        return {layer: forward for find in self.faster_layers for layer, forward in find(self.model).items()}

    @cached_property
    def _compiled_forwards(self) -> Forwards:
        return self.compiled.forwards(self.model) if self.compiled else {}

    def arrange(self, batch: Mapping[str, Tensor]) -> LaidOutBatch:
        return self.layout.arrange(batch, self.device)

    @contextmanager
    def active(self, maskless: bool, training: bool = True) -> Iterator[None]:
        """In training this must span backward too, since activation checkpointing runs the forward again."""
        forwards = {**self._layer_forwards, **(self._compiled_forwards if training else {})}
        with ExitStack() as stack:
            if maskless:
                stack.enter_context(internals.attention_set_to(language_model(self.model).config, attention.NAME))
            for module, forward in forwards.items():
                stack.enter_context(replaced(module, forward=forward))
            if self.compiled and training:
                stack.enter_context(self.compiled.running(self.model))
            yield

    def loss(self, wrapped: nn.Module, batch: LaidOutBatch) -> Tensor:
        """Negative log-likelihood plus any auxiliary loss, summed over the predicted tokens."""
        extra: dict[str, Any] = {}
        with ExitStack() as stack:
            if self.auxiliary:  # with its own cross-entropy at zero, the model's loss is the auxiliary one
                stack.enter_context(internals.loss_function_set_to(language_model(self.model), _no_loss))
                extra["labels"] = batch.inputs["input_ids"]

            def total(nll: Tensor, output: Any) -> Tensor:
                return nll + output["loss"].float() * batch.predicted if self.auxiliary else nll

            if self.head is None:
                output = wrapped(**batch.inputs, **extra, use_cache=False)
                logits = output["logits"].flatten(0, 1).float()
                smoothing = self.label_smoothing
                return total(F.cross_entropy(logits, batch.targets, reduction="sum", label_smoothing=smoothing), output)
            results = stack.enter_context(self._head_replaced(head_loss, batch))
            finish = self.model.register_forward_hook(lambda _, __, out: {"loss": total(results[0], out)}, prepend=True)
            stack.callback(finish.remove)
            return wrapped(**batch.inputs, **extra, use_cache=False)["loss"]

    @torch.no_grad()
    def scores(self, batch: LaidOutBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Each position's negative log-likelihood, likeliest id and target. Some targets may be IGNORED."""
        with self.active(batch.maskless, training=False):
            if self.head is None:
                logits = self.model(**batch.inputs, use_cache=False)["logits"].flatten(0, 1)
                losses = F.cross_entropy(logits.float(), batch.targets, ignore_index=IGNORED, reduction="none")
                return losses, logits.argmax(1), batch.targets
            with self._head_replaced(head_scores, batch) as results:
                self.model(**batch.inputs, use_cache=False)
        losses, best = results[0]
        return losses, best, batch.targets if batch.counted is None else batch.targets[batch.counted]

    @contextmanager
    def _head_replaced(self, compute: Callable, batch: LaidOutBatch) -> Iterator[list[Any]]:
        module = language_model(self.model).get_output_embeddings()
        results: list[Any] = []

        def forward(hidden: Tensor) -> Any:
            usage.mark(HEAD_LOSS)
            hidden, targets = hidden.flatten(0, 1), batch.targets
            if batch.counted is not None:
                hidden, targets = hidden.index_select(0, batch.counted), targets[batch.counted]
            return compute(hidden, module.weight, module.bias, targets, self.head)

        def keep(_: nn.Module, inputs: Any, result: Any) -> Tensor:
            results.append(result)
            return inputs[0].new_zeros(*inputs[0].shape[:2], 1)

        with replaced(module, forward=forward), module.register_forward_hook(keep):
            yield results


def _no_loss(logits: Tensor, *_: Any, **__: Any) -> Tensor:
    return logits.new_zeros((), dtype=torch.float32)
