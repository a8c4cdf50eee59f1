"""What streaming costs on several ranks: python -m benchmarks.streaming [--against CHECKOUT] [--processes 1 2 4]

A run under torchrun streams generated text. Its passes are left out, so the time is that of the data and the loop.
CHECKOUT is a folder with another version of hf-clm, such as the last release's.
"""

import argparse
import json
import os
import random
import string
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import harness
from hf_clm.model.tokenizer import from_bpe, train_bpe

_VOCABULARY = 8192
_BLOCK_SIZE = 1024
_GLOBAL_BATCH = 64
_WORDS_IN_ROW = 600

# Every version of hf-clm must be able to run this.
_ON_EACH_RANK = """
import json, os, sys, time
import torch, transformers, hf_clm

class WithoutPasses(hf_clm.ClmTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        return torch.zeros(())

class Clock(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        self.began = time.process_time()

    def on_train_end(self, args, state, control, **_):
        with open(f"seconds-{args.process_index}", "w") as file:
            file.write(str(time.process_time() - self.began))

hf_clm.train(json.loads(sys.argv[1]), trainer_class=WithoutPasses, callbacks=[Clock()])
"""


def _write_model_and_text(folder: Path, tokens: int) -> None:
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 9))) for _ in range(6000)]
    # A word is at least one token, and the stream reads ahead, so twice as many words keep it within its first scan.
    texts = [" ".join(draw.choices(words, k=_WORDS_IN_ROW)) for _ in range(2 * tokens // _WORDS_IN_ROW)]
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    from_bpe(train_bpe(texts[:500], _VOCABULARY)).save_pretrained(folder / "model")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=_VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes)  # type: ignore[arg-type]
    LlamaForCausalLM(config).save_pretrained(folder / "model")
    (folder / "rank.py").write_text(_ON_EACH_RANK)


def _seconds_by_rank(folder: Path, checkout: Path, *, processes: int, steps: int) -> list[float]:
    settings = {
        "model_name_or_path": "model",
        "train_file": "text.jsonl",
        "output_dir": tempfile.mkdtemp(dir=folder),
        "cache_dir": "cache",
        "streaming": True,
        "shuffle_buffer": 1000,
        "block_size": _BLOCK_SIZE,
        "global_batch_size": _GLOBAL_BATCH,
        "per_device_train_batch_size": 8,
        "max_steps": steps,
        "save_strategy": "no",
        "fast": False,
        "use_cpu": True,
    }
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local_addr", "127.0.0.1"]
    finished = subprocess.run(
        [*launcher, "--nproc_per_node", str(processes), "rank.py", json.dumps(settings)],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(checkout.absolute()), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    if finished.returncode:
        sys.exit(finished.stdout + finished.stderr)
    return [float((folder / f"seconds-{rank}").read_text()) for rank in range(processes)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--steps", type=int, default=150)
    given = parser.parse_args()
    checkouts = {"this": Path(__file__).parent.parent}
    if given.against:
        checkouts[str(given.against)] = given.against

    tokens = given.steps * _GLOBAL_BATCH * _BLOCK_SIZE
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        _write_model_and_text(Path(temporary), tokens)
        for processes in given.processes:
            for name, checkout in checkouts.items():
                seconds = _seconds_by_rank(Path(temporary), checkout, processes=processes, steps=given.steps)
                rows.append([name, str(processes), f"{sum(seconds):.1f}", f"{max(seconds):.1f}"])
    print(harness.machine())
    print(f"CPU seconds for {tokens:,} tokens")
    harness.print_table(["Version", "Ranks", "All ranks", "The busiest"], rows)


if __name__ == "__main__":
    main()
