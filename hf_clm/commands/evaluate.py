"""hf-clm eval: score a model or an export. Given a run folder, compare the models in it."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_clm.commands.flags import Parser, positive_int

if TYPE_CHECKING:
    from hf_clm.commands.stored_run import StoredRun


def command(argv: Sequence[str]) -> int:
    parser = Parser(
        "eval",
        "MODEL --validation_file PATH [--key value ...]",
        f"{__doc__} It takes the model and data keys of `hf-clm train` too.",
    )
    parser.add_argument(
        "--stride",
        type=positive_int,
        metavar="N",
        help="slide a window of block_size by N tokens, scoring each token once",
    )
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object, and nothing else, on standard output"
    )
    own, rest = parser.parse_known_args(argv)
    if not rest or rest[0].startswith("-"):
        parser.error("give the model first: a hub name, an export or a run folder")
    from hf_clm.system import console, disk, ranks

    with contextlib.redirect_stdout(sys.stderr) if own.json else contextlib.nullcontext():
        result = _compare(rest[0], rest[1:], own.stride)
    if own.json and console.prints_for_node():
        print(disk.to_json(result))
    ranks.leave()
    return 0


def _compare(model: str, flags: Sequence[str], stride: int | None) -> dict[str, Any]:
    from hf_clm.callbacks.eval_logging import describe
    from hf_clm.commands import stored_run
    from hf_clm.system import console

    folder = Path(model).expanduser()
    run = stored_run.StoredRun.around(folder)
    models = stored_run.models_in(folder)
    if not models:
        scores = _score(model, flags, run, stride)
        console.say("\n".join(describe(scores)))
        return scores
    results = {name: _score(str(path), flags, run, stride) for name, path in models.items()}
    rows = [(name, "\n".join(describe(scores))) for name, scores in results.items()]
    losses = {name: scores["eval/loss"] for name, scores in results.items() if scores["eval/loss"] is not None}
    best = min(losses, key=losses.__getitem__, default=None)
    if best and len(results) > 1:
        rows.append(("best", best))
    console.table(f"Scores of {folder}", rows)
    return {**list(results.values())[-1], "models": results, "best": best}


def _score(model: str, flags: Sequence[str], run: "StoredRun | None", stride: int | None) -> dict[str, Any]:
    from hf_clm.config.settings import from_command_line
    from hf_clm.data.sampling.samples import Windows
    from hf_clm.errors import UserError
    from hf_clm.evaluation.evaluator import Evaluator
    from hf_clm.job.preparing import prepare_job
    from hf_clm.speed.tuning import tune
    from hf_clm.system import metric_names

    defaults = run.settings_for(Path(model).expanduser(), flags) if run else {}
    job = prepare_job(
        from_command_line(flags, defaults={**defaults, "model_name_or_path": model, "do_eval": True, "do_train": False})
    )
    if run:
        run.check_held_out(job.data.ledger, flags)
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
    objective = tune(job.load_model().model, args, job.workload, recipe=job.recipe).objective
    evaluator = Evaluator(objective, args, job.recipe, backend=job.backend, tokenizer=job.model.tokenizer)
    return {
        key: value for key, value in metric_names.public_names(evaluator(sets), 0).items() if key != metric_names.STEP
    }
