"""Made without-row-numbers/, a run and its token store, with the code of the last release that stored no row numbers.

git worktree add OLD e52e395
PYTHONPATH=OLD python tests/data/store/record_without_row_numbers.py
"""

import contextlib
import json
import shutil
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import hf_clm

FOLDER = Path(__file__).with_name("without-row-numbers")
FOLDER.mkdir()
with contextlib.chdir(FOLDER):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=32, max_position_embeddings=32, **sizes)).save_pretrained("base")
    # Each row's ids are all its line's number.
    lines = [json.dumps({"input_ids": [line] * 5}) if line % 3 else "" for line in range(1, 20)]
    Path("rows.jsonl").write_text("\n".join(lines) + "\n")
    hf_clm.train(
        model_name_or_path="base",
        train_file="rows.jsonl",
        validation_split_percentage=25,
        output_dir="out",
        cache_dir="cache",
        per_device_train_batch_size=4,
        max_steps=2,
        save_strategy="no",
        export_epochs=False,
        use_cpu=True,
    )
    shutil.rmtree("cache/hf-clm/tokens-v1/digests")  # They go by inodes, and so serve no copy.
    for path in [Path("out/report.html"), *Path("cache").rglob("*.lock")]:
        path.unlink()
