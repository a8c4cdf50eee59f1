"""Publishing a model for use: after an epoch, or at the end."""

from typing import Any

import torch

from .. import ranks
from ..model.export import has_adapters, whole_weights, write_model
from .run_folder import FINAL, RunFolder


def export(
    folder: RunFolder,
    name: str,
    model: Any,
    tokenizer: Any,
    *,
    here: bool,
    card: str,
    facts: dict[str, Any],
    dtype: torch.dtype | None = None,
) -> None:
    """Every rank must call this, and it writes where `here` holds.

    The FINAL model joins what the folder already holds, and has any adapters merged into it.
    """
    final = name == FINAL
    weights = whole_weights(model, here, dtype, adapters_only=has_adapters(model) and not final)

    def write() -> None:
        folder.open_staging(name)
        with folder.writing(name) as staged:
            write_model(staged, model, weights, tokenizer, merge=final)
            if final and has_adapters(model):
                write_model(staged / "adapter", model, weights, tokenizer)
            (staged / "README.md").write_text(card, encoding="utf-8")
            if final:
                folder.publish_final(facts)
            else:
                folder.publish(name, facts)

    ranks.together(write, here=here)
