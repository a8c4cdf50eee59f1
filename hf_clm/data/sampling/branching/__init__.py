"""How a branch goes on with the samples that its trunk has not seen."""

from hf_clm.data.sampling.branching.continuing import continued, data_of_trunk
from hf_clm.data.sampling.branching.recording import record

__all__ = ["continued", "data_of_trunk", "record"]
