"""The metrics: their public names, and those that are computed by `evaluate` modules."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from .disk import finite_or_null
from .errors import UserError, first_line

STEP = "optimizer_step"


def public_names(logs: Mapping[str, Any], step: int) -> dict[str, Any]:
    """Trainer's log under wandb's names. Its closing summary gives nothing, since that is not a step's."""
    if "train_loss" in logs:
        return {}
    record: dict[str, Any] = {STEP: step}
    sets = _set_names(logs)
    for key, value in logs.items():
        if key == "train_tokens_per_second":  # Trainer's counts evaluating and saving too, so ours goes first
            record.setdefault("train/tokens_per_second", value)
        elif key not in ("step", "train_runtime"):
            record[_renamed(key, sets)] = value
    return finite_or_null(record)


def public_name(key: str, logs: Mapping[str, Any]) -> str:
    """Of one key of `logs`."""
    return _renamed(key, _set_names(logs))


def _set_names(logs: Mapping[str, Any]) -> list[str]:
    return sorted((key[5:-5] for key in logs if re.fullmatch(r"eval_.+_loss", key)), key=len, reverse=True)


def _renamed(key: str, sets: Sequence[str]) -> str:
    if not key.startswith("eval_"):
        return f"train/{key.removeprefix('train_')}"
    name = next((name for name in sets if key.startswith(f"eval_{name}_")), None)
    return f"eval/{name}/{key[len(name) + 6 :]}" if name else f"eval/{key[5:]}"


def perplexity(loss: float) -> float:
    return math.exp(loss) if not loss > 700 else math.inf


@cache
def accuracy_metric() -> Any:
    """evaluate's own accuracy needs the network, and every prediction in memory. This one takes counts."""
    import datasets
    import evaluate

    class TokenAccuracy(evaluate.Metric):
        def _info(self) -> Any:
            counts = datasets.Features({"correct": datasets.Value("int64"), "predicted": datasets.Value("int64")})
            return evaluate.MetricInfo("The share of tokens that the model ranks first.", citation="", features=counts)

        def _compute(self, correct: list[int], predicted: list[int]) -> dict[str, float]:
            return {"accuracy": sum(correct) / sum(predicted) if sum(predicted) else math.nan}

    return TokenAccuracy(keep_in_memory=True)


def load_modules(names: Sequence[str]) -> dict[str, Any]:
    modules = {}
    for name in names:
        import uuid

        import evaluate

        try:
            module = evaluate.load(name, experiment_id=uuid.uuid4().hex)
        except Exception as error:  # a module's own code runs here
            raise UserError(
                f"eval_metrics: cannot load {name!r}: {first_line(error)}. Without the network, give a path."
            ) from error
        for features in module.features if isinstance(module.features, list) else [module.features]:
            if not {"predictions", "references"} <= features.keys():
                raise UserError(
                    f"eval_metrics: {name} must take predictions and references, not {', '.join(features)}."
                )
        modules[name] = module
    return modules


def feed(module: Any, rows: Sequence[tuple[np.ndarray, np.ndarray]], tokenizer: Any) -> None:
    """Give a module (predicted, true) ids in the form that it declares: single ids, lists of them, or text."""
    features = (module.features[0] if isinstance(module.features, list) else module.features)["predictions"]
    sides = [[row[side].tolist() for row in rows] for side in (0, 1)]
    if getattr(features, "dtype", None) == "string":
        if tokenizer is None:
            raise UserError(f"eval_metrics: {module.name} compares text, which needs a tokenizer. Set tokenizer_name.")
        sides = [tokenizer.batch_decode(side) for side in sides]
    elif not hasattr(features, "feature"):
        sides = [[token for row in side for token in row] for side in sides]
    module.add_batch(predictions=sides[0], references=sides[1])


def results_of(name: str, module: Any) -> dict[str, float]:
    try:
        results = module.compute()
    except Exception as error:  # a module's own code runs here
        raise UserError(
            f"eval_metrics: {name} failed: {first_line(error)}. Remove it, or wrap it in a module of your own."
        ) from error
    return {key: float(value) for key, value in results.items() if isinstance(value, int | float | np.number)}


def token_bytes(tokenizer: Any, vocabulary: int) -> np.ndarray:
    """How many bytes of text each id stands for. A special token stands for none."""
    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    byte_level = "ByteLevel" in repr(decoder) or hasattr(tokenizer, "byte_encoder")
    sizes = np.zeros(max(vocabulary, len(tokenizer)), np.int64)
    for token, index in tokenizer.get_vocab().items():
        if index >= len(sizes):
            continue
        if byte_level:  # each character spells one byte
            sizes[index] = len(token)
        elif "WordPiece" in repr(decoder):
            sizes[index] = len(token.encode()) + (-2 if token.startswith("##") else 1)
        else:
            sizes[index] = 1 if re.fullmatch(r"<0x[0-9A-F]{2}>", token) else len(token.replace("▁", " ").encode())
    for index, token in tokenizer.added_tokens_decoder.items():
        if index < len(sizes):
            sizes[index] = 0 if token.special or index in tokenizer.all_special_ids else len(token.content.encode())
    return sizes
