"""What a branch must have in common with its trunk, checked as soon as each part is known."""

from hf_clm.checkpoints import identity
from hf_clm.checkpoints.branch import Branch, config_changes
from hf_clm.errors import UserError
from hf_clm.job.blueprint import Blueprint
from hf_clm.job.job import Job
from hf_clm.model import fingerprint
from hf_clm.model.anatomy import has_adapters
from hf_clm.system import console, disk
from hf_clm.system.types import JsonObject


def check_model(branch: Branch, model: Blueprint) -> None:
    config = identity.as_json(fingerprint.config_settings(model.config))
    if branch.record["identity"]:
        branch.refuse_changes({identity.MODEL_CONFIG: config})
    else:
        _check_against_files(branch, model, config)


def _check_against_files(branch: Branch, model: Blueprint, config: JsonObject) -> None:
    """For a checkpoint without an identity, such as a stock Trainer's, into which Trainer would load what fits."""
    trains_adapters = has_adapters(model.skeleton)
    if trains_adapters != branch.record["has_adapters"]:
        raise branch.refusal(["only the branch has adapters" if trains_adapters else "only the trunk has adapters"])
    try:
        saved = disk.read_json(branch.checkpoint / "config.json")
    except (OSError, ValueError):  # Adapters are saved without one, and a stored branch's trunk may be gone.
        return
    # Trainer has aligned the special tokens with the tokenizer, and the embeddings may have grown.
    own = {key: value for key, value in config.items() if not key.endswith("_token_id")}
    if changes := config_changes(saved, {**own, "vocab_size": model.vocabulary_size}):
        raise branch.refusal(changes)


def check_job(branch: Branch, job: Job) -> None:
    branch.refuse_changes(job.identity)
    if job.workload.steps <= branch.step:
        key = "max_tokens" if job.recipe.max_tokens else "max_steps" if job.recipe.max_steps else "num_train_epochs"
        raise UserError(
            f"branch_from: the checkpoint is of step {branch.step:,}, and {key} leaves no step after that. A branch's "
            f"length counts from its trunk's step 0, so max_steps: {branch.step + 100} would train 100 more."
        )
    if identity.BASE_MODEL in branch.changes(job.identity):
        console.note(f"the model is not the one that the trunk began with. All weights come from {branch.checkpoint}.")
