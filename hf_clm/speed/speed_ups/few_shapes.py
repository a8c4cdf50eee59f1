"""Micro-batches of unequal size are padded a little, to one of a few shapes. cuDNN and Metal plan anew for each."""

from hf_clm.config.extensions import Extensions
from hf_clm.speed.layout import Padding
from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning

_SIZES_PER_DOUBLING = 8


class FewShapes(SpeedUp):
    name = "rounding shapes"

    def obstacle(self, extensions: Extensions) -> str | None:
        if extensions.loss:
            return f"{extensions.loss} gets each batch as it was collated"
        return None

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        workload = setup.workload
        sizes_vary = workload.typical_length < workload.length or workload.isolated
        return setup.args.fast and not setup.device.is_cpu and sizes_vary and not tuning.objective.auxiliary

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        return tuning.with_padding(Padding(sizes_per_doubling=_SIZES_PER_DOUBLING, longest=setup.workload.length))

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return ""
