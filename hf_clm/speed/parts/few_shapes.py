"""Passes of unequal size are padded a little, to one of a few shapes. cuDNN and Metal plan anew for each."""

from hf_clm.speed.layout import Padding
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning


class FewShapes(SpeedUp):
    name = "rounding shapes"

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        unequal = setup.work.typical_length < setup.work.length or setup.work.isolated
        return setup.args.fast and not setup.device.is_cpu and unequal and not tuning.objective.auxiliary

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_layout(padding=Padding(sizes_per_doubling=8, longest=setup.work.length))

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return ""
