"""Flax checkpoints, read without JAX."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgpack
import torch
from transformers.utils import cached_file

from hf_clm.errors import UserError, first_line
from hf_clm.system import internals

ARCHITECTURES = {"gpt2": "GPT-2", "gptj": "GPT-J", "gpt_neo": "GPT-Neo", "llama": "Llama"}
_WEIGHTS = "flax_model.msgpack"
_LEAF_NAMES = {"kernel": "weight", "scale": "weight", "embedding": "weight"}


def check_architecture(config: Any) -> None:
    if config.model_type not in ARCHITECTURES:
        raise UserError(
            f"from_flax reads {', '.join(ARCHITECTURES.values())}, not {config.model_type}. "
            "Convert the model with transformers 4: from_pretrained(…, from_flax=True).save_pretrained(…)."
        )


def weight_files(name: str, hub: dict[str, Any]) -> list[Path]:
    def fetch(file: str) -> Path | None:
        try:
            found = cached_file(name, file, **hub)
        except OSError:
            return None
        return Path(found) if found else None

    if single := fetch(_WEIGHTS):
        return [single]
    if (index := fetch(_WEIGHTS + ".index.json")) is None:
        raise UserError(f"from_flax: {name} has no {_WEIGHTS}. Check model_revision, or remove from_flax.")
    files = []
    for shard in sorted(set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values())):
        if (file := fetch(Path(shard).name)) is None:
            raise UserError(f"from_flax: {name} lacks the shard {shard}. Copy the model again.")
        files.append(file)
    return files


def load_into(model: Any, name: str, hub: dict[str, Any]) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    filled: set[int] = set()
    for file in weight_files(name, hub):
        for path, value in _leaves(_read(file), ()):
            key = ".".join((*path[:-1], _LEAF_NAMES.get(path[-1], path[-1])))
            parameter = parameters.get(key, parameters.get(f"{model.base_model_prefix}.{key}"))
            if parameter is None:
                raise UserError(f"{file}: the model has no place for {'/'.join(path)}. Does the config belong to it?")
            value = value.t() if path[-1] == "kernel" else value
            with internals.gathered(parameter), torch.no_grad():
                if value.shape != parameter.shape:
                    raise UserError(
                        f"{file}: {key} has the shape {list(value.shape)}, and the config gives "
                        f"{list(parameter.shape)}. "
                        "Does the config belong to it?"
                    )
                # Of tied weights the embedding counts, as in Flax.
                if id(parameter) not in filled or path[-1] == "embedding":
                    parameter.copy_(value)
            filled.add(id(parameter))
    if missing := [key for key, parameter in parameters.items() if id(parameter) not in filled]:
        raise UserError(
            f"from_flax: {name} lacks {len(missing)} weights, such as {missing[0]}. Is it a whole language model?"
        )


def _read(file: Path) -> dict[str, Any]:
    try:
        tree = msgpack.unpackb(file.read_bytes(), ext_hook=_array, strict_map_key=False)
        return dict(tree["params"] if list(tree) == ["params"] else tree)
    except (ValueError, TypeError, RuntimeError, AttributeError) as error:
        raise UserError(
            f"{file} is not a Flax checkpoint ({first_line(error)}). Is it cut off, or a Git LFS pointer?"
        ) from error


def _array(code: int, data: bytes) -> torch.Tensor:
    shape, dtype, buffer = msgpack.unpackb(data)
    return torch.frombuffer(bytearray(buffer), dtype=getattr(torch, dtype)).reshape(shape)


def _leaves(tree: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], torch.Tensor]]:
    if not isinstance(tree, dict):
        yield path, tree
    elif "__msgpack_chunked_array__" in tree:  # Flax cuts arrays of over a gigabyte
        chunks, shape = ([tree[key][str(n)] for n in range(len(tree[key]))] for key in ("chunks", "shape"))
        yield path, torch.cat(chunks).reshape(shape)
    else:
        for key, branch in tree.items():
            yield from _leaves(branch, (*path, str(key)))
