"""A digest of the model that a run starts from, to notice when it is another."""

from pathlib import Path
from typing import Any

import torch
import xxhash

from hf_clm.config.arguments import ModelArguments
from hf_clm.system import disk

_INCIDENTAL = ("transformers_version", "_name_or_path", "architectures", "use_cache", "dtype")
_WHOLE_BYTES = 1 << 30  # a larger file is sampled, which is enough since training changes weights everywhere


def config_settings(config: Any) -> dict[str, Any]:
    return {key: value for key, value in config.to_dict().items() if key not in _INCIDENTAL and not key.startswith("_")}


def weights_digest(options: ModelArguments, model: Any = None) -> str | None:
    if model is not None:
        digest = xxhash.xxh3_64()
        for value in model.state_dict().values():
            digest.update(value.detach().reshape(-1).contiguous().cpu().view(torch.uint8).numpy().data)
        return digest.hexdigest()
    if options.model_name_or_path is None:
        return None
    folder = Path(options.model_name_or_path).expanduser()
    if not folder.is_dir():
        # The commit has an entry of its own in the identity, so that a branch's run keeps its folder.
        return f"{options.model_name_or_path}@{options.model_revision or 'main'}"
    patterns = ["flax_model*.msgpack"] if options.from_flax else ["model*.safetensors", "pytorch_model*.bin"]
    return disk.digest_of(
        [disk.sampled_digest(file, _WHOLE_BYTES) for pattern in patterns for file in sorted(folder.glob(pattern))]
    )
