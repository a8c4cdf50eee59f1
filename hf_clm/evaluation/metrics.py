"""Perplexity, accuracy, bits per byte, and the metrics that `evaluate` modules compute."""

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from hf_clm.errors import UserError, first_line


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
