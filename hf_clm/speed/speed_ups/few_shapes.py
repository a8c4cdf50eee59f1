"""Micro-batches of unequal size are padded a little, to one of a few shapes. cuDNN and Metal plan anew for each."""

from hf_clm.config.extensions import Extensions
from hf_clm.speed.layout import Padding
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning


class FewShapes(SpeedUp):
    name = "rounding shapes"

    def obstacle(self, extensions: Extensions) -> str | None:
        return f"{extensions.loss} gets each batch as it was collated" if extensions.loss else None

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        unequal = setup.workload.typical_length < setup.workload.length or setup.workload.isolated
        return setup.args.fast and not setup.device.is_cpu and unequal and not tuning.objective.auxiliary

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_layout(padding=Padding(sizes_per_doubling=8, longest=setup.workload.length))

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return ""
