"""Publishing a model for use: after an epoch, or at the end."""

from pathlib import Path
from typing import Any

import torch

from .. import ranks
from ..model.export import has_adapters, whole_weights, write_model
from . import atomic


def export(
    folder: Path,
    model: Any,
    tokenizer: Any,
    *,
    here: bool,
    card: str,
    facts: dict[str, Any],
    dtype: torch.dtype | None = None,
    final: bool = False,
) -> None:
    """Every rank must call this, and it writes where `here` holds.

    The `final` model joins what the folder already holds, and has any adapters merged into it.
    """
    weights = whole_weights(model, here, dtype, adapters_only=has_adapters(model) and not final)

    def write() -> None:
        with atomic.writing(folder / "model" if final else folder) as staged:
            write_model(staged, model, weights, tokenizer, merge=final)
            if final and has_adapters(model):
                write_model(staged / "adapter", model, weights, tokenizer)
            (staged / "README.md").write_text(card, encoding="utf-8")
            if final:
                atomic.publish_into(folder, "model", facts)
            else:
                atomic.publish(folder, facts)

    ranks.together(write, here=here)
