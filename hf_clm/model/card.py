"""The model card that goes with each export."""

import html
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hf_clm.model.adapter_facts import adapter_methods, base_parameter_count, describe_adapters
from hf_clm.model.anatomy import language_model, parameter_count
from hf_clm.model.origin import ModelOrigin
from hf_clm.system.console import plural
from hf_clm.system.metric_names import public_names

_NOT_SCORES = ("runtime", "second", "tokens", "preparation_time")


@dataclass(frozen=True)
class TrainingFacts:
    """What a card says about the training, up to the step of its export."""

    output_dir: str
    step: int
    epoch: float | None
    tokens_seen: int | None
    ledger: Mapping[str, Any]
    scores: Mapping[str, Any]  # empty unless the model was evaluated at this step
    optimizer_and_schedule: Mapping[str, str]  # rows of the card's table, by their labels
    global_batch: int
    compute_dtype: torch.dtype | None  # None without mixed precision
    max_grad_norm: float | None
    seed: int


def _text(value: Any) -> str:
    """Paths and names stay text: nothing in them becomes a link, a tag or another cell."""
    return re.sub(
        r"[\\`*\[\]|!#~]|(?<!\w)_|_(?!\w)",
        lambda match: f"&#{ord(match.group())};",
        html.escape(" ".join(str(value).split()), quote=False),
    )


def _table(rows: Mapping[str, Any]) -> list[str]:
    return ["| | |", "|---|---|", *(f"| {_text(key)} | {_text(value)} |" for key, value in rows.items()), ""]


def model_card(model: nn.Module, origin: ModelOrigin, training: TrainingFacts, *, adapters_alone: bool) -> str:
    """The text of README.md. With `adapters_alone`, it describes an export that holds no base model."""
    step, epoch, tokens, ledger = training.step, training.epoch, training.tokens_seen, training.ledger
    facts = {**_model_facts(model, origin, adapters_alone), "Steps": f"{step:,}"}
    if epoch and not ledger.get("train", {}).get("streaming"):  # Trainer takes a whole stream for one epoch
        facts["Steps"] += f" (epoch {epoch:.3g})"
    if tokens:
        facts["Tokens seen"] = f"{tokens:,}"
    for number, source in enumerate(ledger.get("train", {}).get("sources", []), 1):
        facts["Data" if number == 1 else f"Data {number}"] = _source(source)
    shown = {
        key: "not finite" if value is None else f"{value:.4f}"
        for key, value in public_names(training.scores, step).items()
        if key.startswith("eval/") and isinstance(value, int | float | None) and not key.endswith(_NOT_SCORES)
    }
    return "\n".join(
        [
            "---",
            *(f"{key}: {json.dumps(value)}" for key, value in _header(model, origin, adapters_alone).items()),
            "---\n",
            f"# {_text(os.path.basename(os.path.abspath(training.output_dir)))}\n",
            "A causal language model trained with hf-clm.\n",
            *_table(facts),
            "## Recipe\n",
            *_table({**training.optimizer_and_schedule, **_settings(training)}),
            "## Scores\n",
            *(_table(shown) if shown else ["It was not evaluated at this step.\n"]),
        ]
    )


def _header(model: nn.Module, origin: ModelOrigin, adapter: bool) -> dict[str, str | list[str]]:
    header: dict[str, str | list[str]] = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["hf-clm", *(method.lower() for method in adapter_methods(model))],
    }
    base = origin.base_name
    if base and not os.path.exists(base) and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", base):
        header["base_model"] = base
    return header


def _model_facts(model: nn.Module, origin: ModelOrigin, adapter: bool) -> dict[str, str]:
    base, name = language_model(model), origin.base_name
    start = "none: trained from scratch" if name is None else name or "a model object without a name"
    if earlier := origin.earlier_adapter:
        start += f", with the adapter {earlier.folder} merged in"
    size, trained = base_parameter_count(model), parameter_count(model, trainable=True)
    facts = {"Base model": start, "Architecture": f"{base.config.model_type}, {size:,} parameters"}
    if adapter_methods(model):
        facts["Architecture"] += " without the adapters"
        where = "saved alone, to be loaded onto the base model" if adapter else "merged into these weights"
        facts["Adapters"] = f"{describe_adapters(model)}; {trained:,} trained parameters, {where}"
    elif trained != size:
        facts["Architecture"] += f", of which {trained:,} were trained"
    return facts


def _source(source: Mapping[str, Any]) -> str:
    if "samples" not in source:
        return f"{source['path']} (streamed)"
    amount = f"{source['tokens']:,} tokens, {plural(source['documents'], 'document')}"
    if unused := source.get("tokens_past_max_samples"):
        amount = f"the first {source['tokens'] - unused:,} of {amount}"
    if "share" in source:
        amount += f"; {source['share']:.1%} of the mixture"
    return f"{source['path']} ({amount})"


def _settings(training: TrainingFacts) -> dict[str, str]:
    return {
        "Global batch": plural(training.global_batch, "sample"),
        "Mixed precision": str(training.compute_dtype or "none").removeprefix("torch."),
        "Gradient clipping": f"{training.max_grad_norm:g}" if training.max_grad_norm else "none",
        "Seed": str(training.seed),
    }
