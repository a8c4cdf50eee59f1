"""A branch's relation to its trunk: where it leaves it, and which settings it may change."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from transformers import TrainerState

from hf_clm.checkpoints import identity
from hf_clm.checkpoints.held_files import HeldFiles
from hf_clm.checkpoints.state import BranchRecord, run_state
from hf_clm.errors import UserError
from hf_clm.system.types import Json, JsonObject

# The keys of an identity that decide what the weights and the optimizer's state mean, or how they are stored.
FIXED_KEYS = (
    "tokenizer",
    "optim",
    "optim_args",
    "optim_target_modules",
    "weight_decay_scope",
    "bf16",
    "fp16",
    "dtype",
    "lora_r",
    "lora_alpha",
    "lora_target_modules",
    *identity.ADAPTER_AND_BASE_KEYS,
    "add_tokens",
    "freeze",
)
_OWN_RATE = "embedding_learning_rate"
_SETTING_OF_POSITIONS = ("max_position_embeddings", "rope_parameters")


@dataclass(frozen=True)
class Branch:
    record: BranchRecord
    is_stored: bool  # An earlier start has made the record.
    is_checked_early: bool  # against the trunk, before the data is read; otherwise only when the copy is due
    # Those of the trunk's checkpoint. None if it is gone, and on a rank that does not write to the run folder.
    files: HeldFiles | None = None
    tokenizer_json: str | None = None  # the trunk's, where train_tokenizer_vocab_size made it

    @property
    def step(self) -> int:
        return self.record["step"]

    @property
    def checkpoint(self) -> Path:
        return Path(self.record["checkpoint"])

    @property
    def trunk(self) -> Path:
        return Path(self.record["trunk"])

    @property
    def has_files(self) -> bool:
        return self.files is not None and bool(self.files.names)

    @property
    def name(self) -> str:
        """What stands for the trunk's checkpoint in the branch's identity, wherever it has been moved."""
        return f"step {self.step}, digest {self.record['digest']}"

    def changes(self, own: Mapping[str, Json]) -> dict[str, str]:
        """How the branch's identity, or a part of it, differs from the trunk's. Each is in words, by its key."""
        changed = identity.differences(self.record["identity"], own)
        changed.pop(identity.BRANCH, None)
        return changed

    def refuse_changes(self, own: JsonObject) -> None:
        """`own` is the branch's identity, or as much of it as is known so far."""
        trunks = self.record["identity"]
        changed = self.changes(own)
        if None in (trunks.get("tokenizer"), own.get("tokenizer")):  # Rows of input_ids need none.
            changed.pop("tokenizer", None)
        refused = [words for key, words in changed.items() if key in FIXED_KEYS]
        if identity.BASE_MODEL in changed and self.record["has_adapters"]:  # Other checkpoints hold all the weights.
            refused.append(changed[identity.BASE_MODEL])
        # It gives the optimizer more groups of parameters. Its value may change.
        if _OWN_RATE in changed and (_OWN_RATE in trunks) != (_OWN_RATE in own):
            refused.append(changed[_OWN_RATE])
        if _optimizer_class(trunks) != _optimizer_class(own):
            refused += [changed[key] for key in ("deepspeed optimizer", identity.EXTENSIONS) if key in changed]
        if identity.MODEL_CONFIG in changed:
            refused += config_changes(trunks[identity.MODEL_CONFIG], own[identity.MODEL_CONFIG])
        if refused:
            raise self.refusal(refused)

    def refusal(self, changes: list[str]) -> UserError:
        return UserError(
            f"branch_from: a branch keeps the model, the tokenizer and the kind of optimizer of {self.checkpoint}, but "
            f"{'; '.join(changes)}. Use the trunk's settings for these, or start from the weights alone, with that "
            "checkpoint as model_name_or_path."
        )


def card_rows(state: TrainerState) -> dict[str, str]:
    """What a model card says of the trunk. There is nothing for a run that is no branch."""
    record = run_state(state).get("branch")
    if record is None:
        return {}
    name = Path(*Path(record["checkpoint"]).parts[-2:])  # A card may be published, and the rest of the path is private.
    rows = {
        "Branched from": f"{name}. The steps and tokens count from that run's beginning, and the data and the recipe "
        f"are those after step {record['step']:,}"
    }
    if record["schedule"]:
        rows["Trunk's schedule"] = record["schedule"]
    return rows


def config_changes(trunks: Mapping[str, Json], own: Mapping[str, Json]) -> list[str]:
    """In words, those that the trunk's weights do not allow. Dropout and rotary positions have no weights."""
    free = {key for key in own if "dropout" in key or key.endswith("pdrop")}
    if own.get("rope_parameters"):
        free.update(_SETTING_OF_POSITIONS)
    return [words for key, words in identity.differences(trunks, own).items() if key not in free]


def _optimizer_class(of_run: Mapping[str, Json]) -> tuple[str, str]:
    """The names of DeepSpeed's optimizer and of the user's own. Each is empty where the run has none."""
    deepspeeds = (of_run.get("deepspeed optimizer") or {}).get("type", "")
    users = of_run.get(identity.EXTENSIONS, {}).get("optimizer_cls_and_kwargs", "")
    return deepspeeds.lower(), users.partition("(")[0]
