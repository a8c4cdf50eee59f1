"""hf-clm prepare: fill the token store ahead of the job."""

from collections.abc import Sequence

from hf_clm.config import launch
from hf_clm.config.settings import from_command_line
from hf_clm.data import ledger
from hf_clm.data.preparation import cache_folder
from hf_clm.errors import UserError
from hf_clm.job import footprint
from hf_clm.job.preparing import prepare_job
from hf_clm.system import console, ranks

_SHOWN_TOKENS = 96


def command(argv: Sequence[str]) -> int:
    with launch.planning_for(launch.world_size()):
        settings = from_command_line(argv)
        if settings.get("streaming"):
            raise UserError(
                "streaming reads the data as it trains, so there is nothing to prepare. Pass --streaming false."
            )
        # The machine that prepares need not be one that could train.
        for key in ("tf32", "fp8"):
            settings.given.pop(key, None)
        job = prepare_job(settings)
    data, folder = job.data, footprint.run_folder(job)
    rows = [
        (name, ledger.describe(data.ledger[split]) or "none")
        for name, split in (("Training", "train"), ("Evaluation", "eval"))
    ]
    ids = (data.train if data.train is not None else next(iter(data.evaluation.values())))[0]["input_ids"][
        :_SHOWN_TOKENS
    ].tolist()
    decodable = job.model.tokenizer is not None and max(ids) < len(job.model.tokenizer)
    rows += [("First block", job.model.tokenizer.decode(ids) if decodable else " ".join(map(str, ids)))]
    rows += [("Token store", str(cache_folder(job.model.options.cache_dir)))]
    if folder.read():
        rows += [("Ledger", f"not written, since {folder.path} holds a run and its ledger")]
    elif ranks.is_main():
        try:
            folder.write_json("ledger.json", data.ledger)
        except OSError as error:
            raise UserError(f"cannot write to {folder.path}: {error.strerror}. Choose another output_dir.") from error
        rows += [("Ledger", str(folder.path / "ledger.json"))]
    console.table("Prepared", rows)
    return 0
