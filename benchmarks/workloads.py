"""The models and batches that every contender gets, with float32 master weights."""

from dataclasses import dataclass
from typing import Any

_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


@dataclass(frozen=True)
class Workload:
    model_type: str
    config: dict[str, Any]
    block: int
    batch: int
    accumulation: int
    merged: int  # the micro-batch that an expert would choose on an 80 GiB GPU
    pretrained: str | None = None  # its weights and real text; without it, random weights and tokens
    lora_rank: int | None = None  # on every linear layer, trained on chats of up to `block` tokens


def _llama(width: int, inner: int, layers: int, heads: int, shared_heads: int, vocabulary: int) -> dict[str, Any]:
    keys = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "vocab_size",
    )
    return {
        **dict(zip(keys, (width, inner, layers, heads, shared_heads, vocabulary), strict=True)),
        "tie_word_embeddings": True,
    }


WORKLOADS = {
    "cpu-small": Workload("llama", _llama(256, 1024, 4, 4, 4, 49_152), 512, 8, 1, 8),
    "gpt2": Workload("gpt2", {"vocab_size": 50_257}, 1024, 4, 16, 64),
    "gpt2-no-dropout": Workload("gpt2", {"vocab_size": 50_257, **_NO_DROPOUT}, 1024, 4, 16, 64),
    "gptj": Workload(
        "gptj", {"n_embd": 768, "n_layer": 12, "n_head": 12, "rotary_dim": 64, "vocab_size": 51_200}, 1024, 4, 2, 8
    ),
    "llama1b": Workload("llama", _llama(2048, 8192, 16, 32, 8, 128_256), 2048, 4, 4, 8),
    "smol-lora": Workload("llama", {}, 1024, 8, 1, 8, pretrained=_SMOL, lora_rank=8),
    "smol-full": Workload("llama", {}, 1024, 4, 2, 8, pretrained=_SMOL),
}
