"""Flax checkpoints, read without JAX."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import msgpack
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from hf_clm.errors import UserError, first_line
from hf_clm.model.hub_options import HubOptions
from hf_clm.system import internals

ARCHITECTURES = {"gpt2": "GPT-2", "gptj": "GPT-J", "gpt_neo": "GPT-Neo", "llama": "Llama"}
_WEIGHTS = "flax_model.msgpack"
_TORCH_NAMES = {"kernel": "weight", "scale": "weight", "embedding": "weight"}

# What msgpack has parsed: in a sound checkpoint, nested dicts whose leaves are tensors.
_Tree: TypeAlias = dict[str, Any]


def check_architecture(config: PreTrainedConfig) -> None:
    if config.model_type not in ARCHITECTURES:
        raise UserError(
            f"from_flax reads {', '.join(ARCHITECTURES.values())}, not {config.model_type}. "
            "Convert the model with transformers 4: from_pretrained(…, from_flax=True).save_pretrained(…)."
        )


def weight_files(name: str, hub: HubOptions) -> list[Path]:
    """The one file of the model `name`, or all its shards."""
    if single_file := _fetch(name, _WEIGHTS, hub):
        return [single_file]
    index_file = _fetch(name, f"{_WEIGHTS}.index.json", hub)
    if index_file is None:
        raise UserError(f"from_flax: {name} has no {_WEIGHTS}. Check model_revision, or remove from_flax.")
    index = json.loads(index_file.read_text(encoding="utf-8"))
    files = []
    for shard in sorted(set(index["weight_map"].values())):
        file = _fetch(name, Path(shard).name, hub)
        if file is None:
            raise UserError(f"from_flax: {name} lacks the shard {shard}. Copy the model again.")
        files.append(file)
    return files


def _fetch(name: str, file_name: str, hub: HubOptions) -> Path | None:
    try:
        path = cached_file(name, file_name, **hub)
    except OSError:
        return None
    return Path(path) if path else None


def load_into(model: PreTrainedModel, name: str, hub: HubOptions) -> None:
    """Every weight of the checkpoint must have a place in the model, and every place must be filled."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    filled: set[nn.Parameter] = set()
    for file in weight_files(name, hub):
        for path, value in _leaves(_read(file)):
            *module_path, leaf = path
            key = ".".join([*module_path, _TORCH_NAMES.get(leaf, leaf)])
            # A checkpoint of the model without its head lacks the prefix.
            parameter = parameters.get(key, parameters.get(f"{model.base_model_prefix}.{key}"))
            if parameter is None:
                raise UserError(f"{file}: the model has no place for {'/'.join(path)}. Does the config belong to it?")
            if leaf == "kernel":
                value = value.t()
            with internals.gathered(parameter), torch.no_grad():
                if value.shape != parameter.shape:
                    raise UserError(
                        f"{file}: {key} has the shape {list(value.shape)}, and the config gives "
                        f"{list(parameter.shape)}. Does the config belong to it?"
                    )
                # Where the head is tied to the embeddings, Flax uses the embeddings' values, and so do we.
                if parameter not in filled or leaf == "embedding":
                    parameter.copy_(value)
            filled.add(parameter)
    missing = [key for key, parameter in parameters.items() if parameter not in filled]
    if missing:
        raise UserError(
            f"from_flax: {name} lacks {len(missing)} weights, such as {missing[0]}. Is it a whole language model?"
        )


def _read(file: Path) -> _Tree:
    try:
        tree = msgpack.unpackb(file.read_bytes(), ext_hook=_decode_array, strict_map_key=False)
        if list(tree) == ["params"]:
            tree = tree["params"]
        return dict(tree)
    except (ValueError, TypeError, RuntimeError, AttributeError) as error:
        raise UserError(
            f"{file} is not a Flax checkpoint ({first_line(error)}). Is it cut off, or a Git LFS pointer?"
        ) from error


def _decode_array(extension_code: int, data: bytes) -> Tensor:
    shape, dtype, buffer = msgpack.unpackb(data)
    return torch.frombuffer(bytearray(buffer), dtype=getattr(torch, dtype)).reshape(shape)


def _leaves(tree: _Tree | Tensor, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    """Each tensor, with the keys that lead to it."""
    if not isinstance(tree, dict):
        yield path, tree
    elif "__msgpack_chunked_array__" in tree:  # Flax stores an array of over a gigabyte in pieces
        yield path, torch.cat(_as_list(tree["chunks"])).reshape(_as_list(tree["shape"]))
    else:
        for key, branch in tree.items():
            yield from _leaves(branch, (*path, str(key)))


def _as_list(tree: _Tree) -> list:
    """Flax stores a list as a dict with the keys "0", "1" and so on."""
    return [tree[str(index)] for index in range(len(tree))]
