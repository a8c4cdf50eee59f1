"""Writes the checkpoints and logits beside this file. Needs transformers 4.57 and Flax."""

import json
from pathlib import Path

import jax
import numpy as np
import transformers as t

IDS = [[3, 1, 4, 1, 5, 9, 2, 6]]
SMALL = {"vocab_size": 24, "bos_token_id": 0, "eos_token_id": 0}
GPT = {**SMALL, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 16}
LLAMA = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
NEO = {
    "hidden_size": 8,
    "num_layers": 2,
    "num_heads": 2,
    "attention_types": [[["global", "local"], 1]],
    "window_size": 4,
}
CONFIGS = {
    "gpt2": t.GPT2Config(**GPT),
    "gptj": t.GPTJConfig(**GPT, rotary_dim=2),
    "gpt_neo": t.GPTNeoConfig(**SMALL, **NEO, max_position_embeddings=16),
    "llama": t.LlamaConfig(**SMALL, **LLAMA, max_position_embeddings=16),
}

for name, config in CONFIGS.items():
    model, random = t.FlaxAutoModelForCausalLM.from_config(config), np.random.RandomState(0)
    # Fresh biases and norms are all alike, and would hide a mix-up.
    model.params = jax.tree.map(lambda w: w + 0.3 * random.randn(*w.shape).astype(np.float32), model.params)  # noqa: B023
    if name == "llama":
        model.params = model.to_bf16(model.params)
    folder = Path(__file__).parent / name
    model.save_pretrained(folder, max_shard_size="5KB" if name == "gptj" else "1GB")
    logits = model(np.array(IDS), params=model.to_fp32(model.params)).logits
    (folder / "expected.json").write_text(
        json.dumps({"ids": IDS, "logits": np.asarray(logits, float).round(6).tolist()})
    )
