"""Passes over two short documents, on the model's own path and on a tuned one. They leave no trace in the model."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_clm.data.collator import ClmCollator
from hf_clm.data.reading.rows import IGNORED
from hf_clm.data.sampling.samples import sample
from hf_clm.data.sampling.workload import Workload
from hf_clm.model import anatomy
from hf_clm.model.undisturbed import undisturbed
from hf_clm.speed.comparison import HIDDEN, Disagreement, Outcome, relative_errors, sketch
from hf_clm.speed.objective import Objective
from hf_clm.speed.precision import FLOAT32, Precision
from hf_clm.speed.probe_weights import ProbeWeights
from hf_clm.system import internals
from hf_clm.system.device import Device

_LONGEST = 12  # tokens in a document
_LOSS_SCALES = (128.0, 8.0, 0.5)  # for float16, each token's; the first that does not overflow is used


@dataclass(frozen=True)
class Trial:
    """The conditions of one pass."""

    precision: Precision = FLOAT32
    fresh: bool = False  # weights, in place of the model's own
    documents: int = 2


class Probe:
    def __init__(self, model: nn.Module, device: Device, precision: Precision, work: Workload) -> None:
        """`precision` is the run's."""
        self.model, self.device, self.precision, self.work = model, device, precision, work
        self.config = anatomy.language_model(model).config
        limits = [2 * work.length // 3, (anatomy.context_length(self.config) or 24) // 2]
        length = max(2, min(_LONGEST, *limits, anatomy.attention_window(self.config) or _LONGEST))
        self.documents = [self.tokens(length, seed=0), self.tokens(max(2, length // 2), seed=1)]
        self.weights = ProbeWeights(model)
        self._loss_scales: dict[Trial, float] = {}
        self._references: dict[Trial, Outcome] = {}
        self._logit_shape: tuple[float, float | None] | None = None

    def tokens(self, length: int, seed: int) -> np.ndarray:
        return np.random.RandomState(seed).randint(anatomy.vocabulary_size(self.model), size=length)

    def rows(self, documents: int = 2) -> dict[str, Tensor]:
        return ClmCollator()([{"input_ids": ids} for ids in self.documents[:documents]])

    def packed(self) -> dict[str, Tensor]:
        """The same two documents, isolated in one row."""
        return ClmCollator()([sample(np.concatenate(self.documents), None, np.array([len(self.documents[0])]))])

    def is_float32(self) -> bool:
        """Whether the run itself computes in plain float32."""
        wide = all(p.element_size() >= 4 for p in self.weights.parameters.values())
        return wide and self.precision == Precision() and not anatomy.float8_layers(self.model)

    def logit_shape(self) -> tuple[float, float | None]:
        """The (scale, cap) between the head and the logits. Made-up head outputs show what fresh weights would hide."""
        if self._logit_shape is None:
            self._logit_shape = self._find_logit_shape()
        return self._logit_shape

    def _find_logit_shape(self) -> tuple[float, float | None]:
        head = anatomy.language_model(self.model).get_output_embeddings()
        if type(head) is not nn.Linear:
            raise Disagreement(f"the head is a {type(head).__name__}, not a plain linear layer")
        ramp = torch.logspace(-3, 5, 32)  # on the host, since Apple's GPUs lack logspace
        raw = torch.cat([ramp, -ramp]).repeat(-(-head.out_features // 32))[: 2 * head.out_features].view(1, 2, -1)
        ids = self.device.send(torch.from_numpy(self.documents[0][None, :2]))
        with (
            undisturbed(self.model, self.device),
            torch.no_grad(),
            self._own_attention_in_float32(),
            head.register_forward_hook(lambda *_: self.device.send(raw.clone())),
        ):
            logits = self.model(input_ids=ids, use_cache=False)["logits"].float().cpu()
        if logits.shape == raw.shape:
            scale, top = float(logits[0, 0, 0] / raw[0, 0, 0]), float(logits.max())
            cap = top if top < 0.99 * scale * float(raw.max()) else None
            expected = cap * torch.tanh(raw * scale / cap) if cap else raw * scale
            if scale > 0 and torch.allclose(logits, expected, rtol=1e-4):
                return scale, cap
        raise Disagreement("the model changes its logits by more than a scale and a cap")

    def reference(self, trial: Trial) -> Outcome:
        """The model's own forward and backward, without dropout."""
        if trial not in self._references:
            batch = {name: self.device.send(value) for name, value in self.rows(trial.documents).items()}
            targets = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED).flatten()

            def loss() -> Tensor:
                if anatomy.has_auxiliary_loss(self.config):
                    return self.model(**batch, use_cache=False)["loss"]
                inputs = {name: value for name, value in batch.items() if name != "labels"}
                return F.cross_entropy(self.model(**inputs, use_cache=False)["logits"].flatten(0, 1).float(), targets)

            for scale in _LOSS_SCALES if self._is_float16(trial.precision) else (1.0,):
                self._loss_scales[trial] = scale
                with self._conditions(trial, training=False):
                    self._references[trial] = self._outcome(loss, targets, trial)
                if self._references[trial].is_finite():
                    break
        return self._references[trial]

    def rounding(self, trial: Trial) -> dict[str, float]:
        """The model's own relative error in each tensor, against float32."""
        return relative_errors(self.reference(trial), self.reference(dataclasses.replace(trial, precision=FLOAT32)))

    def before_rounding_changes(self) -> None:
        """Call this before the model is made to compute less exactly. Only now can its float32 results be had."""
        exact = [Trial(FLOAT32, fresh, documents) for fresh in (False, True) for documents in (1, 2)]
        self._references = {trial: self.reference(trial) for trial in exact}

    def run(self, objective: Objective, batch: dict[str, Tensor], trial: Trial, training: bool = False) -> Outcome:
        """In training, dropout makes the same draws in every run of the same shape."""
        self.reference(trial)  # which finds the loss scale
        objective = dataclasses.replace(objective, model=self.model, label_smoothing=0.0)
        arranged = objective.arrange(batch)

        def loss() -> Tensor:
            return objective.loss(self.model, arranged) / arranged.predicted

        with self._conditions(trial, training), objective.active(arranged.maskless):
            return self._outcome(loss, arranged.targets, trial)

    def token_losses(self, objective: Objective, batch: dict[str, Tensor]) -> Tensor:
        """In float32, for the positions that have a target."""
        objective = dataclasses.replace(objective, model=self.model)
        with self._conditions(Trial(), training=False):
            losses, _, targets = objective.scores(objective.arrange(batch))
        return losses[targets != IGNORED].cpu()

    def _is_float16(self, precision: Precision) -> bool:
        return torch.float16 in (precision.autocast, precision.weights or next(self.model.parameters()).dtype)

    @contextmanager
    def _conditions(self, trial: Trial, training: bool) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(undisturbed(self.model, self.device, training))
            stack.enter_context(self.weights.in_place(trial.fresh, trial.precision.weights))
            if trial.precision == FLOAT32:
                stack.enter_context(self.device.without_tf32())
                stack.enter_context(self._own_attention_in_float32())
            self.device.seed(0)
            yield

    @contextmanager
    def _own_attention_in_float32(self) -> Iterator[None]:
        """Flash attention has no float32, and flex attention would be compiled for it."""
        own = internals.attention_of(self.config)
        with internals.attention_set_to(self.config, "eager" if "flash" in own or "flex" in own else own):
            yield

    def _outcome(self, loss: Callable[[], Tensor], targets: Tensor, trial: Trial) -> Outcome:
        tensors: dict[str, Tensor] = {}
        scale = self._loss_scales[trial] * sum(len(ids) - 1 for ids in self.documents)

        def keep_hidden(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if inputs[0].shape[:-1].numel() == len(targets):
                tensors[HIDDEN] = inputs[0].detach().flatten(0, -2)[targets != IGNORED].float()

        def keep_gradient(name: str, parameter: Tensor) -> None:
            if parameter.grad is not None:
                tensors[name], parameter.grad = sketch(parameter.grad) / scale, None

        with torch.enable_grad(), ExitStack() as hooks:
            if head := anatomy.language_model(self.model).get_output_embeddings():
                hooks.enter_context(head.register_forward_pre_hook(keep_hidden))
            for name, parameter in self.model.named_parameters():
                if parameter.requires_grad:
                    hooks.callback(setattr, parameter, "grad", parameter.grad)
                    parameter.grad = None
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(keep_gradient, name)))
            with self.device.autocast(trial.precision.autocast):
                value = loss()
            if value.requires_grad:
                (value * scale).backward()
        return Outcome(float(value.detach()), {name: tensor.cpu() for name, tensor in tensors.items()})
