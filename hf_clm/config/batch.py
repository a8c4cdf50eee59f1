"""Making the global batch from micro-batches: its size = micro-batch × accumulation × processes."""

from hf_clm.errors import UserError
from hf_clm.system.console import plural

_LARGEST_DEFAULT_MICRO_BATCH = 8  # Trainer's default


def default_micro_batch(global_batch: int, processes: int, accumulation: int | None) -> int:
    """For a user who gave the global batch, and no per_device_train_batch_size."""
    share = max(1, global_batch // processes)
    if accumulation:
        return max(1, share // accumulation)
    return max(size for size in range(1, _LARGEST_DEFAULT_MICRO_BATCH + 1) if share % size == 0)


def accumulation_for(
    global_batch: int, *, micro_batch: int, processes: int, stated: int | None = None, name: str = "global_batch_size"
) -> int:
    """Raises if no accumulation gives the global batch, or if it is not the one that the user `stated`."""
    accumulation, left_over = divmod(global_batch, micro_batch * processes)
    if left_over or not accumulation or (stated and stated != accumulation):
        times = f" × gradient_accumulation_steps {stated}" if stated else ""
        raise UserError(
            f"{name} {global_batch} cannot be made from per_device_train_batch_size {micro_batch}{times} "
            f"on {plural(processes, 'process')}. Change or remove one of them."
        )
    return accumulation
