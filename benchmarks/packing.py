"""How full `packing: whole` makes its blocks on real chats: python -m benchmarks.packing"""

import itertools
import json
import math
import tempfile
from pathlib import Path

import numpy as np
from transformers import AutoConfig, AutoTokenizer

from benchmarks import real_data
from hf_clm.config.arguments import DataArguments
from hf_clm.data.preparation import Preparation, TrainingSet
from hf_clm.data.reading.discovery import discover
from hf_clm.data.sampling.samples import Samples
from hf_clm.data.sampling.stream import Stream

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_SIZES = (256, 512, 1024, 2048, 4096)
COPIES_STREAMED = 4  # So that a stream's pools end at other places than the file does.


def _training_set(file: Path, block_size: int, *, streaming: bool) -> TrainingSet | None:
    options = DataArguments(
        train_file=str(file), packing="whole", too_long="truncate", block_size=block_size, streaming=streaming
    )
    config = AutoConfig.from_pretrained(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    preparation = Preparation(options, tokenizer, config, config.vocab_size, cache=file.parent / "cache", quiet=True)
    sources = discover(options, {}, evaluate=False)
    return preparation.prepare(sources, trains=True, eval_asked=False, eval_declined=True, seed=None).train


def _fewest_blocks(lengths: np.ndarray, block_size: int) -> int:
    """No packing needs fewer. A row that leaves no room for one of some length cannot share with any longer one."""
    fewest = 0
    for shortest in range(1, block_size // 2 + 1):
        is_alone = lengths > block_size - shortest
        others = lengths[~is_alone & (lengths >= shortest)]
        fewest = max(fewest, int(is_alone.sum()) + math.ceil(others.sum() / block_size))
    return fewest


def main() -> None:
    chats = real_data.library_chats()
    text = "".join(json.dumps({"messages": messages}) + "\n" for messages in chats)
    print(f"{len(chats):,} chats\n\n| `block_size` | Truncated | Stored | At best | Streamed |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        once, repeated = Path(folder, "once.jsonl"), Path(folder, "repeated.jsonl")
        once.write_text(text)
        repeated.write_text(text * COPIES_STREAMED)
        for block_size in BLOCK_SIZES:
            stored = _training_set(once, block_size, streaming=False)
            stream = _training_set(repeated, block_size, streaming=True)
            assert isinstance(stored, Samples) and isinstance(stream, Stream)
            first_scan = itertools.takewhile(lambda each: each[1]["round"] == 0, stream.sources[0].samples(None))
            streamed_lengths = [len(sample["input_ids"]) for sample, _ in first_scan]
            shares = [
                np.mean(np.diff(stored.corpus.bounds) > block_size),
                stored.tokens / len(stored) / block_size,
                stored.tokens / block_size / _fewest_blocks(np.diff(stored.pieces.bounds), block_size),
                np.mean(streamed_lengths) / block_size,
            ]
            print(f"| {block_size} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
