"""hf-clm eval: score a model or an export. Given a run folder, compare its epochs."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .flags import Parser, positive

_DATA_KEYS = (
    "train_file",
    "dataset_name",
    "dataset_config_name",
    "dataset_revision",
    "dataset_train_split",
    "dataset_test_split",
    "validation_file",
    "validation_split",
    "validation_split_percentage",
    "max_eval_samples",
)
_READING_KEYS = (
    "text_column",
    "text_split",
    "block_size",
    "packing",
    "isolate_documents",
    "assistant_only_loss",
    "skip_bad_rows",
    "cache_dir",
)


def command(argv: Sequence[str]) -> int:
    parser = Parser(
        "eval",
        "MODEL --validation_file PATH [--key value ...]",
        f"{__doc__} It takes the model and data keys of `hf-clm train` too.",
    )
    parser.add_argument(
        "--stride", type=positive, metavar="N", help="slide a window of block_size by N tokens, scoring each token once"
    )
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object, and nothing else, on standard output"
    )
    own, rest = parser.parse_known_args(argv)
    if not rest or rest[0].startswith("-"):
        parser.error("give the model first: a hub name, an export or a run folder")
    from .. import console, disk, ranks

    with contextlib.redirect_stdout(sys.stderr) if own.json else contextlib.nullcontext():
        result = _compare(rest[0], rest[1:], own.stride)
    if own.json and console.is_speaker():
        print(disk.to_json(result))
    ranks.leave()
    return 0


def _compare(model: str, flags: Sequence[str], stride: int | None) -> dict[str, Any]:
    from .. import console, disk
    from ..callbacks.eval_logging import describe
    from ..config import args_file

    folder = Path(model).expanduser()
    epochs = sorted(
        (path for path in folder.glob("epoch-*") if path.name[6:].isdigit()), key=lambda path: int(path.name[6:])
    )
    if not epochs:
        scores = _score(model, flags, {}, stride)
        console.say("\n".join(describe(scores)))
        return scores
    # The run's own data is the default, read as the run read it.
    given = (
        args_file.given_keys(disk.read_json(folder / "args.json"), "args.json")
        if (folder / "args.json").exists()
        else {}
    )
    own_data = not any(
        flag.partition("=")[0].replace("-", "_") in ("__validation_file", "__dataset_name") for flag in flags
    )
    defaults = {key: given[key] for key in (*_READING_KEYS, *_DATA_KEYS * own_data) if key in given}
    models = {path.name: path for path in epochs} | ({"final": folder} if (folder / "config.json").exists() else {})
    results = {name: _score(str(path), flags, defaults, stride) for name, path in models.items()}
    best = min(
        results, key=lambda name: float("inf") if results[name]["eval/loss"] is None else results[name]["eval/loss"]
    )
    console.table(
        f"Scores of {folder}",
        [*((name, "\n".join(describe(scores))) for name, scores in results.items()), ("best", best)],
    )
    return {**list(results.values())[-1], "models": results, "best": best}


def _score(model: str, flags: Sequence[str], defaults: dict[str, Any], stride: int | None) -> dict[str, Any]:
    from .. import metrics
    from ..config.settings import from_command_line
    from ..data.collator import ClmCollator
    from ..data.samples import Windows
    from ..errors import UserError
    from ..evaluation import Evaluator
    from ..job import Job
    from ..speed.tuning import tune

    job = Job(
        from_command_line(flags, defaults={**defaults, "model_name_or_path": model, "do_eval": True, "do_train": False})
    )
    args, sets = job.args, dict(job.data.evaluation)
    for name, samples in sets.items() if stride else ():
        if stride is None or stride > samples.block_size:
            raise UserError(f"--stride {stride} would skip tokens, since block_size is {samples.block_size}. Lower it.")
        sets[name] = Windows(
            samples.corpus,
            samples.block_size,
            stride,
            samples.packed and not samples.isolate,
            job.settings.get("max_eval_samples"),
        )
    objective = tune(job.load_model(), args, job.work).objective
    modules = metrics.load_modules(args.eval_metrics or [])
    evaluator = Evaluator(
        objective,
        ClmCollator(),
        args.per_device_eval_batch_size,
        args.hardware,
        args.eval_dtype,
        job.tokenizer,
        modules,
        args.disable_tqdm,
    )
    return {key: value for key, value in metrics.public_names(evaluator(sets), 0).items() if key != metrics.STEP}
