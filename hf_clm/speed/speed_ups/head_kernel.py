"""On a GPU, one Triton kernel turns a chunk's logits into the loss and its gradient."""

from torch import Tensor

from hf_clm.speed import usage
from hf_clm.speed.head_loss import Head
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning

CHUNK = 8192
_VOCABULARY_MULTIPLE = 128  # tensor cores want aligned shapes


class HeadKernel(SpeedUp):
    name = "the head's kernel"
    why_idle = "the head loss did not run"

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        return tuning.objective.head is not None and setup.device.triton

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_objective(head=KernelHead(**vars(tuning.objective.head)))

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "Triton cross-entropy"


class KernelHead(Head):
    def rows(self, vocabulary: int) -> int:
        return self.chunk or CHUNK

    def width(self, vocabulary: int) -> int:
        return vocabulary + -vocabulary % _VOCABULARY_MULTIPLE

    def cross_entropy(self, logits: Tensor, targets: Tensor, vocabulary: int, gradient: bool) -> Tensor:
        from hf_clm.speed.triton_cross_entropy import cross_entropy

        usage.mark(HeadKernel.name)
        return cross_entropy(logits, targets, vocabulary, self.scale, self.cap, gradient)
