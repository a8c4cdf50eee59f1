"""Attention gets `is_causal` in place of a mask, which lets SDPA choose its fastest kernel."""

from hf_clm.config.extensions import Extensions
from hf_clm.model.anatomy import attention_window
from hf_clm.speed.attention import NO_MASK
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning
from hf_clm.system import internals

NEEDS_OWN_MASKS = "the batches needed the model's own masks, as a foreign collator's do and rows past its window"


class NoMask(SpeedUp):
    name = NO_MASK
    why_idle = NEEDS_OWN_MASKS

    def obstacle(self, extensions: Extensions) -> str | None:
        return f"{extensions.loss} gets each batch as it was collated" if extensions.loss else None

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        # An auxiliary loss reads the mask, to leave padding out.
        if not setup.args.fast or tuning.objective.auxiliary or internals.attention_of(setup.config) != "sdpa":
            return False
        window, work = attention_window(setup.config), setup.workload
        return window is None or work.length <= window or work.ragged or work.isolated

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_layout(maskless=True, window=attention_window(setup.config))

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return "" if setup.workload.isolated else "no attention mask"  # there, the part that isolates says how


def is_open(tuning: Tuning) -> bool:
    """Whether our attention is on, and no way of keeping documents apart has been chosen yet."""
    return tuning.objective.layout.maskless and tuning.objective.layout.by_document is None
