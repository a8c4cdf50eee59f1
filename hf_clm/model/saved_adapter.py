"""An adapter that a run goes on training: finding its files, and what they say."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import nn

from hf_clm.config import files
from hf_clm.config.arguments import ModelArguments
from hf_clm.errors import UserError, first_line
from hf_clm.model import peft_configs
from hf_clm.model.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from hf_clm.model.anatomy import has_tied_head, plain_name, vocabulary_layers
from hf_clm.model.hub_options import hub_options
from hf_clm.system import disk
from hf_clm.system.types import JsonObject

if TYPE_CHECKING:
    from peft import PeftConfig

KEY = "adapter_name_or_path"
_SUBFOLDER = "adapter"  # of a run folder, and of a repository that a run has pushed to
_TOKEN_ROWS = "trainable_tokens_delta"
_OLD_WEIGHTS = "adapter_model.bin"
_TOKENIZER_FILES = ("tokeniz*", "vocab.*", "merges.txt", "*piece*.model", "*_tokens*.json", "chat_template*")
_LONGEST_QUOTED_ERROR = 120  # characters


@dataclass(frozen=True)
class SavedAdapter:
    name: str  # as the user gave it
    folder: Path

    @classmethod
    def find(cls, options: ModelArguments, *, config_only: bool = False) -> "SavedAdapter":
        """One on the hub is downloaded, or with `config_only` just its config."""
        name = str(options.adapter_name_or_path)
        root = Path(name).expanduser()
        if not root.exists():
            root = _download(name, options, config_only=config_only)
        folder = _folder_within(root)
        if folder is None:
            raise UserError(
                f"{KEY}: {name} has no {ADAPTER_CONFIG}. Give a folder that peft saved, or a whole model as "
                "model_name_or_path."
            )
        if not config_only and not _weight_files(folder):
            raise UserError(f"{KEY}: {name} has no {ADAPTER_WEIGHTS}. Give a folder that peft saved.")
        return cls(name, folder)

    @cached_property
    def stated(self) -> JsonObject:
        """Its config, as the file has it."""
        try:
            return files.read_mapping(self.folder / ADAPTER_CONFIG)
        except UserError as error:
            raise UserError(f"{KEY}: {error}") from error

    def config(self) -> "PeftConfig":
        """A new object each time, since peft changes the one that it is given."""
        return peft_configs.from_saved(self.stated, f"{KEY} {self.name}")

    @property
    def has_tokenizer(self) -> bool:
        return (self.folder / "tokenizer_config.json").is_file()

    @cached_property
    def shapes(self) -> dict[str, list[int]]:
        """Of the tensors in its file, by their names there."""
        file = _weight_files(self.folder)[0]
        try:
            if file.name == _OLD_WEIGHTS:
                tensors = torch.load(file, map_location="meta", weights_only=True)
                return {name: list(tensor.shape) for name, tensor in tensors.items()}
            with safe_open(file, framework="pt") as opened:
                return {name: opened.get_slice(name).get_shape() for name in opened.keys()}  # noqa: SIM118
        except Exception as error:  # safetensors and pickle raise errors of their own classes
            raise UserError(f"{KEY}: cannot read {file}: {first_line(error)}. Restore it from a copy.") from error

    def _trainable_tokens(self) -> set[int]:
        """The ids of the tokens whose rows it holds."""
        stated = self.stated.get("trainable_token_indices") or self.stated.get("token_indices") or []
        by_layer = stated.values() if isinstance(stated, dict) else [stated]
        return {token_id for token_ids in by_layer for token_id in token_ids}

    def rows_of(self, layer_names: list[str]) -> int | None:
        """The vocabulary's size, if it holds the whole weight of one of these layers."""
        for name, shape in self.shapes.items():
            if any(plain_name(name) == f"{layer_name}.weight" for layer_name in layer_names):
                return shape[0]
        return None

    def rows_needed(self, layer_names: list[str]) -> int:
        """The smallest vocabulary that it can be loaded onto. `layer_names` are the embeddings' and the head's."""
        return self.rows_of(layer_names) or max(self._trainable_tokens(), default=-1) + 1

    def holds_rows(self, model: nn.Module, token_ids: Iterable[int]) -> bool:
        """Whether loading it sets these rows of the model's embeddings and head, whatever they held before."""
        trains_all = self._trainable_tokens().issuperset(token_ids)
        held = []
        for layer_name in vocabulary_layers(model):
            has_tokens = any(plain_name(name) == f"{layer_name}.{_TOKEN_ROWS}" for name in self.shapes)
            held.append((has_tokens and trains_all) or self.rows_of([layer_name]) is not None)
        return any(held) if has_tied_head(model) else all(held)


def digest(name: str) -> str:
    """Of a local adapter's content. One on the hub is known by its name, and its commit is recorded beside that."""
    folder = _folder_within(Path(name).expanduser())
    if folder is None:
        return name
    return disk.digest_of([disk.file_digest(file) for file in [folder / ADAPTER_CONFIG, *_weight_files(folder)]])


def _folder_within(root: Path) -> Path | None:
    for folder in (root, root / _SUBFOLDER):
        if (folder / ADAPTER_CONFIG).is_file():
            return folder
    return None


def _weight_files(folder: Path) -> list[Path]:
    """peft loads the first."""
    return [folder / name for name in (ADAPTER_WEIGHTS, _OLD_WEIGHTS) if (folder / name).is_file()]


def _download(name: str, options: ModelArguments, *, config_only: bool) -> Path:
    patterns = [ADAPTER_CONFIG]
    if not config_only:
        patterns += [ADAPTER_WEIGHTS, _OLD_WEIGHTS, *_TOKENIZER_FILES]
    patterns += [f"{_SUBFOLDER}/{pattern}" for pattern in patterns]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, **hub_options(options, name)))
    except Exception as error:  # the hub's client raises errors of many classes
        raise UserError(
            f"{KEY}: cannot find {name!r}. It is not a folder here, and the hub gave no such adapter "
            f"({first_line(error)[:_LONGEST_QUOTED_ERROR]}). "
            "Check the name and the connection; a private adapter needs `hf auth login`."
        ) from error
