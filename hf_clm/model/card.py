"""The model card that goes with each export."""

import html
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from ..config.args_file import plain
from ..metrics import public_names
from .anatomy import language_model, parameter_count

_RECIPE = (
    *("optim", "learning_rate", "lr_scheduler_type", "weight_decay", "adam_beta2", "max_grad_norm", "global_batch"),
    *("bf16", "seed"),
)


def _text(value: Any) -> str:
    """Paths and names stay text: nothing in them becomes a link, a tag or another cell."""
    return re.sub(
        r"[\\`*\[\]|!#~]|(?<!\w)_|_(?!\w)",
        lambda match: f"&#{ord(match.group())};",
        html.escape(" ".join(str(value).split()), quote=False),
    )


def _table(rows: Mapping[str, Any]) -> list[str]:
    return ["| | |", "|---|---|", *(f"| {_text(key)} | {_text(value)} |" for key, value in rows.items()), ""]


def model_card(
    model: Any,
    args: Any,
    step: int,
    epoch: float | None,
    tokens: int | None,
    ledger: Mapping[str, Any],
    scores: Mapping[str, Any],
    adapter: bool = False,
) -> str:
    config = language_model(model).config
    base = getattr(language_model(model), "base_name", config.name_or_path)
    header = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["hf-clm"],
    }
    if base and not os.path.exists(base) and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", base):
        header["base_model"] = base
    facts = {
        "Base model": base or "none: trained from scratch",
        "Architecture": f"{config.model_type}, {parameter_count(model):,} parameters" + ", as a LoRA adapter" * adapter,
        "Steps": f"{step:,}" + (f" (epoch {epoch:.3g})" if epoch else ""),
    }
    if tokens:
        facts["Tokens seen"] = f"{tokens:,}"
    for number, source in enumerate(ledger.get("train", {}).get("sources", []), 1):
        size = f" ({source['tokens']:,} tokens, {source['documents']:,} documents)" if source["tokens"] else ""
        facts["Data" if number == 1 else f"Data {number}"] = source["path"] + size
    lines = ["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---", ""]
    lines += [
        f"# {_text(os.path.basename(os.path.abspath(args.output_dir)))}",
        "",
        "A causal language model trained with hf-clm.",
        "",
    ]
    lines += [
        *_table(facts),
        "## Recipe",
        "",
        *_table({key: plain(getattr(args, key)) for key in _RECIPE if hasattr(args, key)}),
    ]
    shown = {
        key: f"{value:.4f}"
        for key, value in public_names(scores, step).items()
        if key.startswith("eval/") and value is not None and not key.endswith(("runtime", "second", "tokens"))
    }
    return "\n".join(
        [*lines, "## Scores", "", *(_table(shown) if shown else ["It was not evaluated at this step.", ""])]
    )
