"""The models and batches that every contender gets, with float32 master weights."""

from dataclasses import dataclass, replace

from hf_clm.system.types import JsonObject

# A contender's name may end in this and a size. Its global batch stays the workload's.
WITH_MICRO_BATCH = ", micro-batch "
_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GPT2 = {"vocab_size": 50_257}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_GPTJ = {"n_embd": 768, "n_layer": 12, "n_head": 12, "rotary_dim": 64, "vocab_size": 51_200}
_SMALL_LLAMA = {
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": 49_152,
    "tie_word_embeddings": True,
}
_LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Workload:
    model_type: str
    config: JsonObject
    block: int  # The tokens in a sample.
    batch: int  # The samples in a micro-batch.
    accumulation: int
    merged: int  # The micro-batch that one would choose by hand on an 80 GiB GPU.
    pretrained: str | None = None  # It is trained on real text. Without it, the weights and the tokens are random.
    lora_rank: int | None = None  # LoRA is on every linear layer, and trained on chats of up to `block` tokens.
    bits: int | None = None  # Under LoRA, the linear layers are quantized to nf4 or int8.


_SMOL_LORA = Workload("llama", {}, block=1024, batch=8, accumulation=1, merged=8, pretrained=_SMOL, lora_rank=8)
WORKLOADS = {
    "cpu-small": Workload("llama", _SMALL_LLAMA, block=512, batch=8, accumulation=1, merged=8),
    "gpt2": Workload("gpt2", _GPT2, block=1024, batch=4, accumulation=16, merged=64),
    "gpt2-no-dropout": Workload("gpt2", _GPT2 | _NO_DROPOUT, block=1024, batch=4, accumulation=16, merged=64),
    "gptj": Workload("gptj", _GPTJ, block=1024, batch=4, accumulation=2, merged=8),
    "llama1b": Workload("llama", _LLAMA_1B, block=2048, batch=4, accumulation=4, merged=8),
    "smol-lora": _SMOL_LORA,
    "smol-qlora": replace(_SMOL_LORA, bits=4),
    "smol-qlora-8bit": replace(_SMOL_LORA, bits=8),
    "smol-full": Workload("llama", {}, block=1024, batch=4, accumulation=2, merged=8, pretrained=_SMOL),
}
