"""The start-up check: what a model does around its head, and whether a tuned path gives its loss and gradients."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.collator import ClmCollator
from ..data.rows import IGNORED
from ..data.samples import sample
from ..model.anatomy import context_length, language_model, vocabulary_size
from .objective import Objective

_SKETCH = 4096  # entries kept of each gradient, so that the check needs no second copy of them


class Disagreement(Exception):
    pass


@dataclass
class Outcome:
    loss: float
    gradients: dict[str, Tensor]


@contextmanager
def undisturbed(model: nn.Module, device: torch.device, training: bool = False) -> Iterator[None]:
    """Leave the random state, the model's mode and its buffers as they were."""
    modes = {module: module.training for module in model.modules()}
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()] if training else []
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            model.train(training)
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            for module, mode in modes.items():
                module.training = mode
            for buffer, before in buffers:
                buffer.copy_(before)


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


class Probe:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.device = model, device
        length = max(2, min(12, (context_length(language_model(model).config) or 24) // 2))
        self.documents = [self.tokens(size, seed) for seed, size in enumerate((length, max(2, length // 2)))]
        self._references: dict[tuple, Outcome] = {}

    def tokens(self, length: int, seed: int) -> np.ndarray:
        return np.random.RandomState(seed).randint(vocabulary_size(self.model), size=length)

    def batch(self, packed: bool = False) -> dict[str, Tensor]:
        """The same two documents, as rows of unequal length or isolated in one row."""
        if packed:
            return ClmCollator()([sample(np.concatenate(self.documents), None, np.array([len(self.documents[0])]))])
        return ClmCollator()([{"input_ids": ids} for ids in self.documents])

    def logit_shape(self) -> tuple[float, float | None]:
        """The (scale, cap) between the head and the logits. Made-up head outputs show what fresh weights would hide."""
        head = language_model(self.model).get_output_embeddings()
        if type(head) is not nn.Linear:
            raise Disagreement(f"the head is a {type(head).__name__}, not a plain linear layer")
        ramp = torch.logspace(-3, 5, 32, device=self.device)
        raw = torch.cat([ramp, -ramp]).repeat(-(-head.out_features // 32))[: 2 * head.out_features].view(1, 2, -1)
        ids = torch.from_numpy(self.documents[0][None, :2]).to(self.device)
        with undisturbed(self.model, self.device), torch.no_grad(), head.register_forward_hook(lambda *_: raw.clone()):
            logits = self.model(input_ids=ids, use_cache=False)["logits"].float()
        if logits.shape == raw.shape:
            scale, top = float(logits[0, 0, 0] / raw[0, 0, 0]), float(logits.max())
            cap = top if top < 0.99 * scale * float(raw.max()) else None
            if scale > 0 and torch.allclose(
                logits, cap * torch.tanh(raw * scale / cap) if cap else raw * scale, rtol=1e-4
            ):
                return scale, cap
        raise Disagreement("the model changes its logits by more than a scale and a cap")

    def reference(self, dtype: torch.dtype | None, auxiliary: bool) -> Outcome:
        """The model's own forward and backward."""
        if (dtype, auxiliary) not in self._references:
            batch = {name: value.to(self.device) for name, value in self.batch().items()}
            targets = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED).flatten()

            def loss() -> Tensor:
                if auxiliary:
                    return self.model(**batch, use_cache=False)["loss"]
                inputs = {name: value for name, value in batch.items() if name != "labels"}
                return F.cross_entropy(self.model(**inputs, use_cache=False)["logits"].flatten(0, 1).float(), targets)

            self._references[dtype, auxiliary] = self._outcome(loss, dtype, training=False)
        return self._references[dtype, auxiliary]

    def check_every_weight_is_used(self, objective: Objective, dtype: torch.dtype | None) -> None:
        settings = language_model(self.model).config.get_text_config().to_dict()
        # Experts in a list may sit a pass out. Those in one tensor always get a gradient.
        listed = any("experts.0." in name for name, _ in self.model.named_parameters())
        if listed or any(value and "layerdrop" in key for key, value in settings.items()):
            raise Disagreement("which weights are used depends on the data or on chance")
        trained = sum(parameter.requires_grad for parameter in self.model.parameters())
        if len(self.reference(dtype, objective.auxiliary).gradients) < trained:
            raise Disagreement("some weights get no gradient")

    def run(
        self, objective: Objective, batch: dict[str, Tensor], dtype: torch.dtype | None, training: bool = False
    ) -> Outcome:
        arranged = objective.layout.arrange(batch, self.device)
        with objective.active(arranged.maskless, training):
            return self._outcome(lambda: objective.loss(self.model, arranged) / arranged.predicted, dtype, training)

    def check(self, objective: Objective, dtype: torch.dtype | None, packed: bool = False) -> None:
        compare(
            self.run(objective, self.batch(packed), dtype),
            self.reference(dtype, objective.auxiliary),
            self.tolerance(dtype),
        )

    def check_no_leak(self, objective: Objective, dtype: torch.dtype | None) -> None:
        """Another first document must leave the second one's loss as it is. This holds at any precision."""
        losses, split = [], len(self.documents[0])
        for seed in (0, 2):
            batch = self.batch(packed=True)
            batch["input_ids"][0, :split] = torch.from_numpy(self.tokens(split, seed))
            with undisturbed(self.model, self.device), autocast(self.device, dtype):
                scores, _, targets = objective.scores(objective.layout.arrange(batch, self.device))
            losses.append(scores[targets != IGNORED][split - 1 :])
        if not torch.allclose(losses[0], losses[1], rtol=0, atol=self.tolerance(dtype) / 100):
            raise Disagreement("one document's tokens reach the next")

    def tolerance(self, dtype: torch.dtype | None) -> float:
        exact = dtype is None and next(self.model.parameters()).dtype in (torch.float32, torch.float64)
        tf32 = self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return 2e-3 if exact and not tf32 else 0.1

    def _outcome(self, loss: Callable[[], Tensor], dtype: torch.dtype | None, training: bool) -> Outcome:
        gradients: dict[str, Tensor] = {}

        def sketch(name: str, parameter: Tensor) -> None:
            assert parameter.grad is not None
            flat, parameter.grad = parameter.grad.flatten(), None
            norm = torch.linalg.vector_norm(flat, dtype=torch.float32)
            gradients[name] = torch.cat([norm[None], flat[:: len(flat) // _SKETCH | 1].float()])

        with undisturbed(self.model, self.device, training), torch.enable_grad(), ExitStack() as hooks:
            for name, parameter in self.model.named_parameters():
                if parameter.requires_grad:
                    hooks.callback(setattr, parameter, "grad", parameter.grad)
                    parameter.grad = None
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(lambda p, n=name: sketch(n, p)))
            with autocast(self.device, dtype):
                value = loss()
            if value.requires_grad:
                value.backward()
        return Outcome(float(value.detach()), gradients)


def compare(found: Outcome, wanted: Outcome, tolerance: float, directions: bool = True) -> None:
    if not abs(found.loss - wanted.loss) <= tolerance / 10 * max(1, abs(wanted.loss)):
        raise Disagreement(f"its loss is {found.loss:.5f} where the model's is {wanted.loss:.5f}")
    # Some gradients are zero but for rounding, so each is judged with a floor from the largest.
    floor = max((float(gradient[0]) for gradient in wanted.gradients.values()), default=0) / 100
    for name, gradient in wanted.gradients.items():
        ours, part = found.gradients.get(name, torch.zeros_like(gradient)), slice(None if directions else 1)
        if not float((ours - gradient)[part].norm()) <= tolerance * (float(gradient[0]) + floor):
            raise Disagreement(f"its gradient for {name} differs from the model's")
