"""Publishing a model for use: after an epoch, or at the end."""

from typing import Any

import torch

from hf_clm.checkpoints.run_folder import FINAL, RunFolder
from hf_clm.errors import RunError
from hf_clm.model.export import has_adapters, weights_saved_with_adapters, write_model
from hf_clm.model.gathering import whole_weights
from hf_clm.model.origin import ModelOrigin
from hf_clm.model.verification import first_not_finite, require_finite, verify_export
from hf_clm.system import console, ranks


def export(
    folder: RunFolder,
    name: str,
    model: Any,
    tokenizer: Any,
    *,
    here: bool,
    origin: ModelOrigin,
    card: str,
    facts: dict[str, Any],
    dtype: torch.dtype | None = None,
) -> None:
    """Every rank must call this, and it writes where `here` holds.

    The FINAL model joins what the folder already holds, and has any adapters merged into it.
    """
    final = name == FINAL
    only = None if final else weights_saved_with_adapters(model, origin)
    weights = whole_weights(model, keep=here, dtype=dtype, only=only)

    def write() -> None:
        if final:
            require_finite(weights, model)
        elif tensor := first_not_finite(weights, model):  # no error, since the spike guard may yet roll back
            console.warn(f"{name} is not exported: {tensor} holds values that are not finite.")
            return
        folder.open_staging(name)
        with folder.writing(name) as staged:
            write_model(staged, model, origin, weights, tokenizer, merge=final)
            if final and has_adapters(model):
                write_model(staged / "adapter", model, origin, weights, tokenizer)
            (staged / "README.md").write_text(card, encoding="utf-8")
            if final:
                try:
                    verify_export(staged, model, weights)
                except RunError as error:  # there may be no checkpoint, and the weights are the run's work
                    raise RunError(f"{error} Its files are kept in {folder.set_final_aside()}.") from error
                folder.publish_final(facts)
            else:
                folder.publish(name, facts)

    ranks.together(write, here=here)
