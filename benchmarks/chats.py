"""Preparing chats for training on their answers, beside TRL's SFTTrainer. Each run starts with empty caches."""

import argparse
import itertools
import json
import os
import random
import tempfile
import time
from pathlib import Path

from benchmarks import harness
from hf_clm.system.types import JsonObject

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 1024
MOST_EXCHANGES = 4


def _write_chats(file: Path, count: int, *, most_exchanges: int) -> None:
    """An exchange is a question and its answer. Each is numbered, so that no two rows are equal."""
    from benchmarks.real_data import library_chats

    exchanges = enumerate(itertools.cycle(library_chats()))
    draw = random.Random(0)
    with open(file, "w", encoding="utf-8") as out:
        for _ in range(count):
            turns = []
            for number, (question, answer) in itertools.islice(exchanges, draw.randint(1, most_exchanges)):
                turns += [{**question, "content": f"{question['content']} (Task {number})"}, answer]
            out.write(json.dumps({"messages": turns}) + "\n")


# The harness runs each of the next two functions in a process of its own. Imports are not timed.


def ours(file: str, model: str, packing: bool | str = False) -> JsonObject:
    from transformers import AutoConfig, AutoTokenizer

    from hf_clm import DataArguments
    from hf_clm.data.preparation import Preparation
    from hf_clm.data.reading.discovery import discover

    config = AutoConfig.from_pretrained(model)
    tokenizer = AutoTokenizer.from_pretrained(model)
    options = DataArguments(
        train_file=file,
        assistant_only_loss=True,
        block_size=BLOCK,
        too_long="truncate",
        packing=packing,
        validation_split_percentage=0,
    )
    with tempfile.TemporaryDirectory() as cache:
        started, cpu_before = time.perf_counter(), _cpu_seconds()
        preparation = Preparation(
            options=options,
            tokenizer=tokenizer,
            config=config,
            vocab_size=len(tokenizer),
            cache=Path(cache),
            quiet=True,
        )
        sources = discover(options, hub={}, evaluate=False)
        samples = preparation.prepare(sources, trains=True, eval_asked=False, eval_declined=True, seed=0).train
        seconds, cpu_seconds = time.perf_counter() - started, _cpu_seconds() - cpu_before
        return {"seconds": seconds, "cpu": cpu_seconds, "samples": len(samples), "tokens": samples.tokens}


def trl(file: str, model: str, processes: int | None) -> JsonObject:
    """It trains on answers alone only if it has a marked template for the model. Otherwise it only tokenizes."""
    from datasets import load_dataset
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(model)
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), hidden_size=32, num_hidden_layers=1)
    stand_in = AutoModelForCausalLM.from_config(config)  # A trainer needs some model.
    finds_answers = _trl_finds_answers(model)
    with tempfile.TemporaryDirectory() as cache:
        args = SFTConfig(
            cache,
            use_cpu=True,
            bf16=False,
            max_length=BLOCK,
            dataset_num_proc=processes,
            assistant_only_loss=finds_answers,
        )
        started, cpu_before = time.perf_counter(), _cpu_seconds()
        rows = load_dataset("json", data_files=file, split="train", cache_dir=cache)
        samples = SFTTrainer(stand_in, args, train_dataset=rows, processing_class=tokenizer).train_dataset
        seconds, cpu_seconds = time.perf_counter() - started, _cpu_seconds() - cpu_before
        tokens = sum(min(BLOCK, len(ids)) for ids in samples["input_ids"])
    return {"seconds": seconds, "cpu": cpu_seconds, "tokens": tokens, "finds_answers": finds_answers}


def _trl_finds_answers(model: str) -> bool:
    from transformers import AutoTokenizer
    from trl.chat_template_utils import get_training_chat_template

    try:
        get_training_chat_template(AutoTokenizer.from_pretrained(model), require_prefix_preservation=False)
    except ValueError:
        return False
    return True


def _cpu_seconds() -> float:
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def _compare(title: str, file: Path, model: str) -> None:
    given = {"file": str(file), "model": model}
    cores = os.cpu_count()
    results = {
        "TRL": harness.measure("chats", "trl", **given, processes=None),
        f"TRL, `dataset_num_proc` {cores}": harness.measure("chats", "trl", **given, processes=cores),
        "hf-clm": harness.measure("chats", "ours", **given),
        "hf-clm, `packing: whole`": harness.measure("chats", "ours", **given, packing="whole"),
    }
    rows = []
    for name, result in results.items():
        if "error" in result:
            print(f"{name} failed: {result['error']}")
        else:
            rows.append([name, f"{result['seconds']:.1f}", f"{result['cpu']:.1f}", f"{result['tokens']:,}"])
    harness.print_table([title, "Seconds", "CPU seconds", "Tokens kept"], rows)

    *of_trl, unpacked, packed = results.values()
    if all("error" not in result for result in results.values()):
        speed = min(result["seconds"] for result in of_trl) / unpacked["seconds"]
        print(f"hf-clm ÷ the faster TRL: {speed:.2f} × the speed")
        if not of_trl[0]["finds_answers"]:
            print("TRL cannot find the answers in this template, so it only tokenized")
        fullness = packed["tokens"] / (packed["samples"] * BLOCK)
        print(
            f"packing: whole made {packed['samples']:,} blocks of {BLOCK:,} tokens, {fullness:.1%} full\n", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000, help="the chats of each kind")
    parser.add_argument("--chats", type=Path, metavar="FILE.jsonl", help="rows of `messages`, in place of ours")
    parser.add_argument("--model", default=MODEL, help="whose tokenizer and template to use")
    options = parser.parse_args()
    print(f"{harness.machine()}\n")
    if options.chats:
        _compare(options.chats.name, options.chats.resolve(), options.model)
        return
    with tempfile.TemporaryDirectory() as folder:
        for kind, most_exchanges in (("one exchange", 1), (f"1 to {MOST_EXCHANGES} exchanges", MOST_EXCHANGES)):
            file = Path(folder, f"up-to-{most_exchanges}.jsonl")
            _write_chats(file, options.count, most_exchanges=most_exchanges)
            _compare(f"{options.count:,} chats of {kind}", file, options.model)


if __name__ == "__main__":
    main()
