"""The order of samples of a trainer that is used on its own. A job has it in the run's identity."""

from pathlib import Path

from hf_clm.checkpoints.state import stored_run_state
from hf_clm.data.sampling.order import COMPUTED, StepOrder


def continue_as_in(checkpoint: Path | None, order: StepOrder | None) -> None:
    """An earlier release drew every order whole, and its checkpoints do not say that theirs is computed."""
    if order is not None and order.may_be_computed:
        began_computed = checkpoint is None or stored_run_state(checkpoint).get("sample_order") == COMPUTED
        order.keeps_former_order = not began_computed
