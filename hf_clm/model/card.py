"""The model card that goes with each export."""

import html
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from huggingface_hub import ModelCard, ModelCardData
from torch import nn

from hf_clm.model import quantization
from hf_clm.model.adapter_facts import adapter_methods, base_parameter_count, describe_adapters
from hf_clm.model.anatomy import language_model, parameter_count
from hf_clm.model.chat_format import ChatFormat
from hf_clm.model.chat_template.rendering import DATE_VARIABLE
from hf_clm.model.new_tokens import listed
from hf_clm.model.origin import ModelOrigin
from hf_clm.system.console import plural
from hf_clm.system.metric_names import public_names
from hf_clm.system.types import Json

_TEMPLATE = Path(__file__).with_name("card.md.jinja")
_NOT_SCORES = ("runtime", "second", "tokens", "preparation_time")
_HUB_NAME = re.compile(r"[\w.-]+(/[\w.-]+)?")
# The characters that mean something in Markdown. An underscore within a word does not.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]|!#~]|(?<!\w)_|_(?!\w)")


@dataclass(frozen=True)
class TrainingFacts:
    """What a card says about the training, up to the step of its export."""

    output_dir: str
    step: int
    epoch: float | None
    tokens_seen: int | None
    ledger: Mapping[str, Json]
    scores: Mapping[str, Json]  # empty unless the model was evaluated at this step
    optimizer_and_schedule: Mapping[str, str]  # rows of the card's table, by their labels
    global_batch: int
    compute_dtype: torch.dtype | None  # None without mixed precision
    max_grad_norm: float | None
    seed: int
    trunk: Mapping[str, str] = field(default_factory=dict)  # more rows, for a branch


def model_card(model: nn.Module, origin: ModelOrigin, training: TrainingFacts, *, adapters_alone: bool) -> str:
    """The text of README.md. With `adapters_alone`, it describes an export that holds no base model."""
    metadata = ModelCardData(
        base_model=_base_on_the_hub(origin),
        library_name="peft" if adapters_alone else "transformers",
        pipeline_tag="text-generation",
        tags=_tags(model),
    )
    summary = _model_rows(model, origin, adapters_alone=adapters_alone) | _progress_and_data_rows(training)
    recipe = {**training.optimizer_and_schedule, **_settings_rows(training)}
    # The user's text goes in only as the values of variables, which Jinja never evaluates.
    card = ModelCard.from_template(
        metadata,
        template_path=str(_TEMPLATE),
        title=_escaped(os.path.basename(os.path.abspath(training.output_dir))),
        summary=_escaped_rows(summary),
        recipe=_escaped_rows(recipe),
        scores=_escaped_rows(_score_rows(training)),
        usage=_usage(model, adapters_alone=adapters_alone),
    )
    return card.content


def _tags(model: nn.Module) -> list[str]:
    tags = ["hf-clm", *(method.lower() for method in adapter_methods(model))]
    if adapter_methods(model) and quantization.describe(model):
        tags.append("qlora")
    return tags


def _usage(model: nn.Module, *, adapters_alone: bool) -> dict[str, str | bool] | None:
    """For the card's example of a chat. Its texts are Python literals of one line, which cannot end a block of code."""
    chat_format = ChatFormat.of(model)
    if chat_format is None:
        return None
    usage: dict[str, str | bool] = {"adapters_alone": adapters_alone}
    if not chat_format.has_turns:
        usage["prompt"] = repr(chat_format.prompt_text("Hello!"))
    elif chat_format.chat_template_kwargs:
        variables = chat_format.chat_template_kwargs
        # The fixed date is no variable, and as one it would hide the template's clock.
        usage["variables"] = repr({name: value for name, value in variables.items() if name != DATE_VARIABLE})
    return usage


def _escaped(text: str) -> str:
    """Paths and names stay text: nothing in them becomes a link, a tag or another cell."""
    on_one_line = " ".join(text.split())
    without_tags = html.escape(on_one_line, quote=False)
    return _MARKDOWN_SYNTAX.sub(lambda match: f"&#{ord(match.group())};", without_tags)


def _escaped_rows(rows: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(_escaped(label), _escaped(value)) for label, value in rows.items()]


def _base_on_the_hub(origin: ModelOrigin) -> str | None:
    """The hub refuses a card whose base_model is not one of its names."""
    name = origin.base_name
    if name and not os.path.exists(name) and _HUB_NAME.fullmatch(name):
        return name
    return None


def _model_rows(model: nn.Module, origin: ModelOrigin, *, adapters_alone: bool) -> dict[str, str]:
    size = base_parameter_count(model)
    trained = parameter_count(model, trainable=True)
    rows = {
        "Base model": _describe_origin(origin),
        "Architecture": f"{language_model(model).config.model_type}, {size:,} parameters",
    }
    if adapter_methods(model):
        rows["Architecture"] += " without the adapters"
        where = "saved alone, to be loaded onto the base model" if adapters_alone else "merged into these weights"
        rows["Adapters"] = f"{describe_adapters(model)}; {trained:,} trained parameters, {where}"
        if layers := quantization.describe(model):
            kept = "" if adapters_alone else ", whose values these weights hold dequantized"
            rows["Quantization"] = f"QLoRA: the adapters were trained on {layers}{kept}"
    elif trained != size:
        rows["Architecture"] += f", of which {trained:,} were trained"
    if origin.added_tokens:
        rows["New tokens"] = listed(origin.added_tokens)
    return rows


def _describe_origin(origin: ModelOrigin) -> str:
    if origin.base_name is None:
        return "none: trained from scratch"
    text = origin.base_name or "a model object without a name"
    if origin.earlier_adapter:
        text += f", with the adapter {origin.earlier_adapter.folder} merged in"
    if origin.continued_adapter:
        text += f", continuing the adapter {origin.continued_adapter}"
    return text


def _progress_and_data_rows(training: TrainingFacts) -> dict[str, str]:
    train_ledger = training.ledger.get("train", {})
    rows = {**training.trunk, "Steps": f"{training.step:,}"}
    if training.epoch and not train_ledger.get("streaming"):  # Trainer takes a whole stream for one epoch
        rows["Steps"] += f" (epoch {training.epoch:.3g})"
    if training.tokens_seen:
        rows["Tokens seen"] = f"{training.tokens_seen:,}"
    for number, source in enumerate(train_ledger.get("sources", []), start=1):
        label = "Data" if number == 1 else f"Data {number}"
        rows[label] = _describe_source(source)
    return rows


def _describe_source(source: Mapping[str, Json]) -> str:
    if "samples" not in source:
        return f"{source['path']} (streamed)"
    amount = f"{source['tokens']:,} tokens, {plural(source['documents'], 'document')}"
    if unused := source.get("tokens_past_max_samples"):
        unused += source.get("tokens_lost", 0) + source.get("tokens_without_target", 0)
        amount = f"the first {source['tokens'] - unused:,} of {amount}"
    if "trained_on" in source:
        amount += f"; trained on {source['trained_on']}"
    if "share" in source:
        amount += f"; {source['share']:.1%} of the mixture"
    return f"{source['path']} ({amount})"


def _score_rows(training: TrainingFacts) -> dict[str, str]:
    rows = {}
    for metric, value in public_names(training.scores, training.step).items():
        if not metric.startswith("eval/") or metric.endswith(_NOT_SCORES):
            continue
        if value is None:
            rows[metric] = "not finite"
        elif isinstance(value, int | float):
            rows[metric] = f"{value:.4f}"
    return rows


def _settings_rows(training: TrainingFacts) -> dict[str, str]:
    return {
        "Global batch": plural(training.global_batch, "sample"),
        "Mixed precision": str(training.compute_dtype or "none").removeprefix("torch."),
        "Gradient clipping": f"{training.max_grad_norm:g}" if training.max_grad_norm else "none",
        "Seed": str(training.seed),
    }
