"""Whether two passes gave the same loss, hidden states and gradients."""

import math
import statistics
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

HIDDEN = "the last hidden states"
_DIRECTIONS = 16
# A gradient can be zero but for rounding, as a key bias's is. Each is judged as if it had this share of the largest.
_LEAST_SHARE = 1e-3


class Disagreement(Exception):
    pass


@dataclass
class Outcome:
    loss: float
    tensors: dict[str, Tensor]  # on the host: HIDDEN, and the sketch of each gradient under its parameter's name

    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and all(bool(tensor.isfinite().all()) for tensor in self.tensors.values())


def sketch(gradient: Tensor) -> Tensor:
    """Random mixtures of a gradient's rows. Every entry counts in them, and distances are about kept.

    So the check needs no second copy of the gradients.
    """
    matrix = gradient.reshape(-1, gradient.shape[-1] if gradient.dim() else 1)
    if len(matrix) <= _DIRECTIONS:
        return matrix.to(torch.float32, copy=True)
    return _directions(len(matrix), matrix.device) @ matrix.float()


@cache
def _directions(rows: int, place: torch.device) -> Tensor:
    draw = torch.randn(_DIRECTIONS, rows, generator=torch.Generator().manual_seed(rows))
    return (draw / math.sqrt(_DIRECTIONS)).to(place)


def relative_errors(found: Outcome, wanted: Outcome) -> dict[str, float]:
    """For each tensor that either has. A missing gradient is off by 1 and a reversed one by 2."""
    norms = {name: float(tensor.norm()) for name, tensor in wanted.tensors.items()}
    least = _LEAST_SHARE * max((norm for name, norm in norms.items() if name != HIDDEN), default=0)
    errors = {}
    for name in {**wanted.tensors, **found.tensors}:
        difference = found.tensors.get(name, torch.zeros(())) - wanted.tensors.get(name, torch.zeros(()))
        errors[name] = float(difference.norm()) / max(norms.get(name, 0), least, 1e-30)
    return errors


@dataclass(frozen=True)
class Tolerance:
    """Relative errors that always pass."""

    loss: float
    hidden: float
    gradient: float


def allowed_error(name: str, tolerance: Tolerance, rounding: dict[str, float]) -> float:
    """`rounding` has the model's own relative error in each tensor."""
    return max(tolerance.hidden if name == HIDDEN else tolerance.gradient, 3 * rounding.get(name, 0))


def compare_each(
    found: Outcome, wanted: Outcome, tolerance: Tolerance, rounding: dict[str, float] | None = None
) -> None:
    _compare_losses(found, wanted, tolerance.loss)
    for name, error in relative_errors(found, wanted).items():
        if not error <= allowed_error(name, tolerance, rounding or {}):
            what = f"{HIDDEN} differ" if name == HIDDEN else f"its gradient for {name} differs"
            raise Disagreement(f"{what} from the model's by {error:.1%}")


def compare_overall(found: Outcome, wanted: Outcome, rounding: dict[str, float]) -> None:
    """For a trained model in half precision, where single tensors are too noisy to judge. It finds overflows."""
    _compare_losses(found, wanted, 0.05)
    if not found.is_finite():
        raise Disagreement("its gradients are not finite")
    if not rounding:
        return
    error, own = (statistics.median(errors.values()) for errors in (relative_errors(found, wanted), rounding))
    if error > max(0.2, 8 * own):
        raise Disagreement(f"its gradients differ from the model's by {error:.0%}, where rounding explains {own:.0%}")


def _compare_losses(found: Outcome, wanted: Outcome, tolerance: float) -> None:
    if not abs(found.loss - wanted.loss) <= tolerance * max(1, abs(wanted.loss)):
        raise Disagreement(f"its loss is {found.loss:.5f} where the model's is {wanted.loss:.5f}")
