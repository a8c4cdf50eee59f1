"""A study as the object that `hf-clm status --json` prints. Programs read it, so its keys are a stored format."""

from hf_clm.report.study import Entry, Study
from hf_clm.system.types import JsonObject

FORMAT_VERSION = 1


def status_json(study: Study) -> JsonObject:
    return {
        "format_version": FORMAT_VERSION,
        "metric": study.metric.name,
        "greater_is_better": study.metric.greater_is_better,
        "swept_keys": study.swept_keys,
        "not_comparable_in": study.unequal_conditions,
        "runs": [_entry(study, entry) for entry in study.entries],
    }


def _entry(study: Study, entry: Entry) -> JsonObject:
    run = entry.run
    branch = None
    if run.branch_point is not None:
        trunk = study.trunk_of(run)
        branch = {"trunk": str(trunk.folder if trunk else run.branch_point.trunk), "step": run.branch_point.step}
    return {
        "name": run.name,
        "folder": str(run.folder),
        "rank": entry.rank,
        "state": str(run.state),
        "cause": run.cause,
        "step": run.step,
        "steps": run.steps,
        "tokens": run.tokens and int(run.tokens),
        "tokens_per_second": run.tokens_per_second,
        "seconds_left": run.seconds_left,
        "score": entry.score.value if entry.score else None,
        "score_step": entry.score.step if entry.score else None,
        "score_group": entry.group,
        "branch": branch,
        "settings": entry.settings,
    }
