"""Telling a run's own files in a mirror from other people's."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

import xxhash

from hf_clm.checkpoints.mirror.index import DAMAGED, RECORDS_PART, Index, part_of
from hf_clm.checkpoints.mirror.storage import Storage
from hf_clm.errors import UserError
from hf_clm.system.run_files import CHECKPOINT, NUMBERED, RECORDS

_READ_UP_TO = 2**20  # bytes; a larger file goes by its size
_SHOWN_OBSTACLES = 3
_MODELS_FILE = re.compile(
    r"(adapter/)?((adapter_|generation_|tokenizer_)?config\.json|tokenizer\.json|chat_template\.jinja|README\.md"
    r"|manifest\.json|trainer_state\.json|(optimizer|scheduler)\.pt|(adapter_)?model(-\d+-of-\d+)?\.safetensors)"
)


def is_ours(storage: Storage, index: Index, key: str, size: int) -> bool:
    """Whether the run put this file there, and nobody has changed it. A damaged checkpoint is still the run's."""
    known = [files[key] for files in (index.files, index.loose) if key in files]
    if known and (CHECKPOINT.fullmatch(part_of(key)) or DAMAGED in known):
        return True
    checksums = [content.xxh3 for content in known if content.size == size]
    if not checksums or size > _READ_UP_TO:
        return bool(checksums)
    content = storage.read_bytes(key)
    return content is None or xxhash.xxh3_128_hexdigest(content) in checksums


def refuse_obstacles(storage: Storage, index: Index, sizes: dict[str, int], names: Iterable[str]) -> None:
    """Raise if writing under these names would replace someone else's file. `sizes` is the mirror's listing."""
    obstacles = []
    for name in names:
        obstacles += [str(parent) for parent in PurePosixPath(name).parents if str(parent) in sizes]
        if name in sizes and not is_ours(storage, index, name, sizes[name]):
            obstacles.append(name)
    if not obstacles:
        return
    unique = list(dict.fromkeys(obstacles))
    shown = ", ".join(storage.at(key) for key in unique[:_SHOWN_OBSTACLES])
    if len(unique) > _SHOWN_OBSTACLES:
        shown += f" and {len(unique) - _SHOWN_OBSTACLES} more"
    raise UserError(
        f"the mirror would overwrite {shown}, which hf-clm did not write, or not in that form. "
        "Move that away, or choose another mirror_to."
    )


def refuse_foreseeable_obstacles(storage: Storage, index: Index) -> None:
    """For the start, when the names of the model's files are not yet known. Others are found when they are due."""
    sizes = storage.sizes()
    names = [key for key in sizes if key in RECORDS]
    for key in sizes.keys() - index.files.keys() - index.loose.keys():
        top, _, rest = key.partition("/")
        is_numbered = NUMBERED.fullmatch(top)
        is_in_place_of_ours = key == top and (is_numbered or part_of(key) == RECORDS_PART)
        if is_in_place_of_ours or _MODELS_FILE.fullmatch(rest if is_numbered else key):
            names.append(key)
    refuse_obstacles(storage, index, sizes, sorted(names))
