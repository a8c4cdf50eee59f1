"""Made the fixtures beside it, with the code of old releases. It replaces nothing that is there.

    git worktree add OLD COMMIT
    PYTHONPATH=OLD python tests/release/record.py PART ...

| Part                                                     | Commit  | Writes                         |
|----------------------------------------------------------|---------|--------------------------------|
| inputs                                                   | any     | inputs/                        |
| first-runs                                               | 2e4a44f | stopped-by-2e4a44f/            |
| later-runs                                               | 5deee84 | stopped-by-5deee84/            |
| chat-inputs                                              | any     | inputs/, for chat-runs         |
| chat-runs                                                | 50cfd6e | stopped-by-50cfd6e/            |
| names, arguments, rows, orders, folders, stores, records | 5deee84 | facts-of-5deee84/PART.json     |
| large-runs                                               | fe5df5d | large-runs-of-fe5df5d/         |
| random-runs                                              | fe5df5d | facts-of-fe5df5d/              |

To pin a later release, add parts that write to folders of their own.
"""

import bz2
import contextlib
import csv
import dataclasses
import gzip
import inspect
import io
import json
import lzma
import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import observe
import pyarrow as pa
import pyarrow.parquet as pq
from transformers import AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

import hf_clm

FACTS = observe.HERE / "facts-of-5deee84"
WORDS = ["the", "a", "cat", "dog", "bird", "sat", "ran", "flew", "on", "under", "mat", "log", "café", "東京"]


@contextlib.contextmanager
def scratch_folder():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        observe.copy_inputs()
        yield


def in_scratch_folder(function, *arguments, **keywords):
    with scratch_folder():
        return function(*arguments, **keywords)


def write_facts(path, facts):
    """Each entry of a list or a mapping at the top gets one line."""

    def line(value):
        return json.dumps(value, ensure_ascii=False)

    sections = []
    for name, section in facts.items():
        if isinstance(section, list):
            entries, brackets = [line(entry) for entry in section], "[]"
        else:
            entries, brackets = [f"{line(key)}: {line(value)}" for key, value in section.items()], "{}"
        sections.append(f" {line(name)}: {brackets[0]}\n  " + ",\n  ".join(entries) + f"\n {brackets[1]}")
    path.parent.mkdir(exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write("{\n" + ",\n".join(sections) + "\n}\n")


def changes(base, values):
    return {name: value for name, value in values.items() if name not in base or base[name] != value}


# The data


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def write_tables(name, rows):
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, f"{name}.parquet")
    with pa.ipc.new_stream(f"{name}.arrow", table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as file:
        file.write_table(table)


def inputs():
    draw = random.Random(0)

    def sentence():
        return " ".join(draw.choices(WORDS, k=draw.randint(3, 12))) + "."

    def turn(role):
        return {"role": role, "content": sentence()}

    texts = [{"text": sentence()} for _ in range(30)]
    ids = [{"input_ids": draw.choices(range(1, 300), k=draw.randint(4, 14))} for _ in range(21)]
    labelled = [{**row, "labels": [-100, -100, *row["input_ids"][2:]]} for row in ids]
    chats = [{"messages": [turn("user"), turn("assistant")]} for _ in range(10)]
    calls = [
        {"messages": [turn("user"), {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {key: 1}}]}]}
        for key in ("x", "y")
    ]
    text_files = {
        "texts.jsonl": as_lines(texts),
        "texts.json": json.dumps(texts[:8]),
        "texts.csv": as_csv(texts[:8]),
        "texts.tsv": as_csv(texts[:8], delimiter="\t"),
        "texts.txt": "\n\n".join(f"{sentence()}\n{sentence()}" for _ in range(6)) + "\n",
        "body.jsonl": as_lines({"body": sentence()} for _ in range(8)),
        "bad.jsonl": as_lines(texts[:4]) + "{not json\n" + as_lines(texts[4:8]),
        "held.jsonl": as_lines({"text": sentence()} for _ in range(4)),
        "ids.jsonl": as_lines(ids),
        "labelled.jsonl": as_lines(labelled),
        "padded.jsonl": as_lines({"input_ids": [n, n + 1, n + 2, 0], "attention_mask": [1, 1, 1, 0]} for n in (3, 7)),
        "chats.jsonl": as_lines(chats),
    }
    observe.INPUTS.mkdir()
    with contextlib.chdir(observe.INPUTS):
        for name, content in text_files.items():
            Path(name).write_text(content, "utf-8")
        few = as_lines(texts[:8])
        Path("utf16.jsonl").write_text(few, "utf-16")
        Path("texts.jsonl.gz").write_bytes(gzip.compress(few.encode(), mtime=0))
        Path("texts.jsonl.bz2").write_bytes(bz2.compress(few.encode()))
        Path("texts.jsonl.xz").write_bytes(lzma.compress(few.encode()))
        Path("texts.jsonl.zst").write_bytes(pa.compress(few.encode(), "zstd", asbytes=True))
        for name, rows in {"texts": texts[:8], "labelled": labelled[:8], "chats": chats[:3], "calls": calls}.items():
            write_tables(name, rows)

        # A stream's cursor moves by chunks of 2 MiB or 1024 rows. These have few tokens in their first chunk.
        wide = [{"text": sentence() if n % 10 == 0 else "", "filler": "x" * 100_000} for n in range(24)]
        wide += [{"text": sentence(), "filler": ""} for _ in range(30)]
        long_files = {
            "long.jsonl.gz": as_lines(wide),
            "long.json.gz": json.dumps(wide),
            "long.csv.gz": as_csv(wide),
            "long.txt.gz": "".join((row["text"] or " " * 120_000) + "\n" for row in wide),
        }
        for name, content in long_files.items():
            Path(name).write_bytes(gzip.compress(content.encode(), mtime=0))
        write_tables("long", [{"text": sentence() if n % 400 == 0 or n >= 1024 else ""} for n in range(1054)])


def chat_inputs():
    """Chats, templates and a tokenizer that 50cfd6e got wrong."""
    draw = random.Random(1)

    def turn(role, **more):
        return {"role": role, "content": " ".join(draw.choices(WORDS, k=draw.randint(3, 20))), **more}

    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    chats = [[turn("user"), turn("assistant", weight=0), turn("user"), turn("assistant")] for _ in range(8)]
    chats += [[turn("user"), turn("assistant", tool_calls=[call])] for _ in range(2)]
    tokenizer = AutoTokenizer.from_pretrained(observe.BASE_MODEL, add_bos_token=True)
    with contextlib.chdir(observe.INPUTS):
        Path("weighted.jsonl").write_text(as_lines({"messages": chat} for chat in chats), "utf-8")
        Path("dated.jinja").write_text(
            "{{ strftime_now('%d %b %Y') }}{% for m in messages %} {{ m.content }}{% endfor %}"
        )
        tokenizer.save_pretrained("with-start-token")


# Stopped runs

STOPPED_AFTER, LAST_STEP = 3, 8
RUN_SETTINGS = {
    **observe.COMMON_SETTINGS,
    "max_steps": LAST_STEP,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.01,
    "logging_steps": 2,  # so that the checkpoint holds the loss of a step that is not logged yet
    "export_epochs": False,
}
MIXTURE = [{"path": "texts.jsonl", "weight": 1}, {"path": "ids.jsonl", "weight": 3}]
LONG_FILES = ["long.jsonl", "long.jsonl.gz", "long.json", "long.csv", "long.txt", "long.parquet", "long.arrow"]
RUNS = {
    "mixed": {
        "train_file": MIXTURE,
        "block_size": 64,
        "isolate_documents": True,
        "validation_split_percentage": 20,
        "per_device_train_batch_size": 5,
    },
    "streamed": {
        "train_file": [{"path": path, "weight": 1} for path in LONG_FILES],
        "validation_file": "held.jsonl",
        "streaming": True,
        "text_split": "line",
        "block_size": 16,
        "shuffle_buffer": 10,
        "per_device_train_batch_size": 12,
    },
    "chat": {"train_file": "chats.jsonl", "chat_template": "chatml", "assistant_only_loss": True},
    "lora": {"train_file": "labelled.jsonl", "lora_r": 2, "lora_dropout": 0.1},
    "rolled-back": {"train_file": "ids.jsonl", "spike_guard": "rollback", "save_steps": 2, "save_total_limit": 1},
}
ANSWERS_ONLY = {"train_file": "weighted.jsonl", "chat_template": "chatml", "assistant_only_loss": True}
CHAT_RUNS = {
    # Its short blocks give samples without a target, and its dropout shows whether they still draw random numbers.
    "weighted": {
        **ANSWERS_ONLY,
        "validation_file": "weighted.jsonl",
        "block_size": 32,
        "lora_r": 2,
        "lora_dropout": 0.1,
    },
    "weighted-stream": {**ANSWERS_ONLY, "streaming": True, "shuffle_buffer": 4},
    "start-token": {"train_file": "chats.jsonl", "chat_template": "chatml", "tokenizer_name": "with-start-token"},
    "plain-chats": {**ANSWERS_ONLY, "train_file": "chats.jsonl", "lora_r": 2, "lora_dropout": 0.1},
    "dated": {"train_file": "chats.jsonl", "chat_template": "dated.jinja"},
}


class StopBySignal(TrainerCallback):
    """Stops the run once it has taken a step for the given time, since a rollback takes some steps twice."""

    def __init__(self, step, times):
        self.step, self.times = step, times

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step + 1 == self.step:
            self.times -= 1
            if self.times == 0:
                signal.raise_signal(signal.SIGTERM)


def stopped_runs(target, names, runs=RUNS):
    """The runs lie in default folders and share one cache. `expected` holds the ends of uninterrupted ones."""
    target.mkdir()
    facts = {}
    for name in names:
        settings, rolls_back = {**RUN_SETTINGS, **runs[name]}, name == "rolled-back"
        with scratch_folder():
            callbacks = [observe.SpoilGradient(step=STOPPED_AFTER + 1)] if rolls_back else []
            folder = Path(hf_clm.train(settings, callbacks=callbacks).args.output_dir)
            (target / "expected" / name).mkdir(parents=True)
            shutil.copy(folder / "model.safetensors", target / "expected" / name)
            facts[name] = {"settings": settings, "folder": folder.as_posix(), **observe.outcome(folder, LAST_STEP)}
        with scratch_folder():
            if (target / "cache").exists():
                shutil.copytree(target / "cache", "cache")
            callbacks = [StopBySignal(STOPPED_AFTER, times=2 if rolls_back else 1)]
            if rolls_back:
                callbacks.append(observe.SpoilGradient(step=STOPPED_AFTER + 1))
            with contextlib.suppress(SystemExit):
                hf_clm.train(settings, callbacks=callbacks)
            assert observe.read_json(folder / "run.json")["status"] != "finished"
            # The folder `digests` remembers inodes and file times, which mean nothing elsewhere.
            of_this_machine = shutil.ignore_patterns("digests", "*.lock", ".lock")
            shutil.copytree("cache", target / "cache", ignore=of_this_machine, dirs_exist_ok=True)
            shutil.copytree(folder, target / folder, ignore=of_this_machine)
    write_facts(target / "facts.json", facts)


def first_runs():
    stopped_runs(observe.HERE / "stopped-by-2e4a44f", list(RUNS))


def later_runs():
    stopped_runs(observe.HERE / "stopped-by-5deee84", ["streamed", "rolled-back"])


def chat_runs():
    stopped_runs(observe.HERE / "stopped-by-50cfd6e", list(CHAT_RUNS), CHAT_RUNS)


LARGE_RUN = {**RUN_SETTINGS, "train_file": "large.parquet", "packing": True, "block_size": 2}
LARGE_MIXTURE = [{"path": "large.parquet", "weight": 1}, {"path": "small.parquet", "weight": 1}]


def large_runs():
    """A run of over 10 million samples, and a branch of it. The data is too large to keep, and is made again."""
    target = observe.HERE / "large-runs-of-fe5df5d"
    facts = {}
    with scratch_folder():
        observe.write_large_inputs()
        facts["trunk"] = large_run(target, "trunk", LARGE_RUN, stops_after=STOPPED_AFTER)
        checkpoint = f"{facts['trunk']['folder']}/checkpoint-{STOPPED_AFTER}"
        branch = {**LARGE_RUN, "train_file": LARGE_MIXTURE, "branch_from": checkpoint}
        facts["branch"] = large_run(target, "branch", branch, stops_after=STOPPED_AFTER + 1)
    write_facts(target / "facts.json", facts)


def large_run(target, name, settings, stops_after):
    hf_clm.train(settings, output_dir=name)
    (target / "expected" / name).mkdir(parents=True)
    shutil.copy(Path(name, "model.safetensors"), target / "expected" / name)
    earlier = set(Path("runs").glob("*"))
    with contextlib.suppress(SystemExit):
        hf_clm.train(settings, callbacks=[StopBySignal(stops_after, times=1)])
    (folder,) = set(Path("runs").glob("*")) - earlier
    shutil.copytree(folder, target / folder, ignore=shutil.ignore_patterns("*.lock", ".lock", "report.html"))
    return {"settings": settings, "folder": folder.as_posix(), "last_step": observe.inspected_samples(name, LAST_STEP)}


# Facts


def random_runs():
    import random_histories

    from hf_clm.data.sampling.corpus import Corpus
    from hf_clm.data.store.verifier import StoredDocuments

    histories = [random_histories.history(seed, lambda each: Corpus.of(StoredDocuments([each]))) for seed in range(48)]
    write_facts(observe.HERE / "facts-of-fe5df5d" / "random-runs.json", {"histories": histories})


def names():
    from hf_clm.config import old_names
    from hf_clm.config.registry import all_options

    public = {name: getattr(hf_clm, name) for name in hf_clm.__all__}
    arguments = ["ClmTrainingArguments", "ModelArguments", "DataArguments"]
    callables = {name: value for name, value in public.items() if name not in (*arguments, "UserError")}
    for name, method in inspect.getmembers(hf_clm.ClmTrainer, inspect.isfunction):
        # Its other methods without an underscore are the ones that its own parts call.
        is_public = (hasattr(Trainer, name) or name == "close") and not name.startswith("_")
        if is_public and method.__module__.startswith("hf_clm"):
            callables[f"ClmTrainer.{name}"] = method
    of_trainer = {field.name for field in dataclasses.fields(TrainingArguments)}
    keys = {*all_options(), *old_names.RENAMED, *old_names.NO_EFFECT, old_names.ORGANIZATION} - of_trainer
    facts = {
        "modules": {name: value.__module__ for name, value in public.items()},
        "parameters": {name: observe.parameters(value) for name, value in callables.items()},
        "fields": {name: observe.own_fields(public[name]) for name in [*arguments, "ClmCollator"]},
        "defaults": {name: observe.field_values(public[name]()) for name in ("ModelArguments", "DataArguments")},
        "flags": {command: observe.own_flags(command) for command in ("check", "eval", "report")},
        "keys": sorted(keys),
    }
    write_facts(FACTS / "names.json", facts)


OUR_ARGUMENTS = [
    {"recipe": "trainer"},
    {"recipe": "trainer", "lr_scheduler_type": "onecycle"},
    {"recipe": "trainer", "fast": False, "weight_decay": 0.1},
    {"fast": False},
    {"output_dir": "somewhere", "run_name": "named"},
    {"global_batch_size": 32, "per_device_train_batch_size": 4},
    {"gradient_accumulation_steps": 3},
    {"max_tokens": 1000, "max_steps_caps_epochs": True},
    {"weight_decay": 0.01},
    {"weight_decay": 0.0, "weight_decay_scope": "all"},
    {"adam_beta1": 0.9},
    {"adam_beta1": 0.8, "cycle_beta1": True, "adam_beta2": 0.999},
    {"lr_scheduler_type": "cosine"},
    {"lr_scheduler_type": "linear", "warmup_steps": 0.1},
    {"lr_scheduler_type": "reduce_lr_on_plateau"},
    {"warmup_steps": 0},
    {"warmup_steps": 25},
    {"optim": "muon"},
    {"optim": "sgd"},
    {"optim": "adamw_torch"},
    {"max_grad_norm": -1, "save_total_limit": -1, "eval_steps": -1, "save_steps": -1},
    {"bf16": True},
    {"fp16": True},
    {"torch_compile": True},
    {"torch_compile_mode": "max-autotune"},
    {"dataloader_drop_last": False},
    {"do_eval": True},
    {"do_eval": True, "do_train": True},
    {"do_eval": False},
    {"eval_on_start": True},
    {"eval_steps": 20},
    {"eval_strategy": "epoch"},
    {"eval_strategy": "steps"},
    {"eval_strategy": "steps", "eval_steps": -1},
    {"eval_strategy": "no", "eval_steps": 20},
    {"save_steps": 30},
    {"save_steps": 0.25},
    {"save_strategy": "steps"},
    {"save_strategy": "steps", "save_steps": 0},
    {"save_strategy": "epoch", "save_only_model": True},
    {"save_strategy": "no"},
    {"save_strategy": "best"},
    {"load_best_model_at_end": True},
    {"load_best_model_at_end": True, "save_steps": 40},
    {"load_best_model_at_end": True, "eval_steps": 40},
    {"metric_for_best_model": "perplexity"},
    {"metric_for_best_model": "eval_accuracy"},
    {"project": "pins"},
    {"project": "pins", "report_to": ["none"]},
    {"report_to": ["tensorboard"]},
    {"log_level": "info", "disable_tqdm": True},
    {"logging_nan_inf_filter": True, "enable_jit_checkpoint": True},
]
PLAIN_ARGUMENTS = [
    {},
    {"output_dir": "somewhere", "learning_rate": 1e-3, "max_steps": 5},
    {"lr_scheduler_type": "linear", "weight_decay": 0.0, "adam_beta2": 0.999, "dataloader_drop_last": False},
    {"lr_scheduler_type": "cosine", "warmup_steps": 3},
    {"weight_decay": 0.1, "adam_beta1": 0.8, "adam_beta2": 0.95},
    {"optim": "adamw_torch", "max_grad_norm": 0.0},
    {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
    {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 4, "logging_steps": 1},
    {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True},
    {"save_strategy": "no", "do_eval": True},
]


def arguments():
    base = observe.settled_arguments({})
    facts = {"base": base, "ours": [], "plain": []}
    for given in [{}, *OUR_ARGUMENTS]:
        facts["ours"].append({"given": given, "changes": changes(base, observe.settled_arguments(given))})
    for given in PLAIN_ARGUMENTS:
        values = in_scratch_folder(observe.arguments_of_a_trainer, given)
        facts["plain"].append({"given": given, "changes": changes(base, values)})
    write_facts(FACTS / "arguments.json", facts)


def rows():
    cases = [
        {"train_file": "labelled.jsonl"},
        {"train_file": MIXTURE, "block_size": 16, "isolate_documents": True},
        {"train_file": "chats.jsonl", "chat_template": "chatml", "assistant_only_loss": True},
    ]
    found = [{"given": given, "rows": in_scratch_folder(observe.training_rows, given)} for given in cases]
    write_facts(FACTS / "rows.json", {"cases": found})


def batch(size, accumulation=1, **others):
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation, **others}


ORDERS_OF_ROWS = [
    (1, [0, 1], batch(1)),
    (2, [0, 1, 2], batch(1, seed=0)),
    (7, [0, 1, 50], batch(2)),
    (7, [0, 1], batch(2, 2, dataloader_drop_last=False)),
    (100, [0, 1], batch(8, seed=2**32 - 1)),
    (100, [0, 1], batch(2, 4, seed=1, data_seed=7)),
    (100, [0, 1], batch(8, train_sampling_strategy="sequential")),
    (100, [0, 1], batch(2, 4, train_sampling_strategy="batch_rebalance")),
    (100, [0], batch(8, recipe="trainer")),
    (1000, [0, 1], batch(6, train_sampling_strategy="group_by_length")),
    (1000, [2], batch(3, 2, train_sampling_strategy="group_by_length", dataloader_drop_last=False)),
    (4097, [0], batch(128, seed=3)),
    (20_000, [0], batch(32, train_sampling_strategy="group_by_length")),
    (65_536, [0, 3], batch(16, 4)),
    (100_003, [0, 1], batch(64, dataloader_drop_last=False)),
    (1_000_000, [0, 1], batch(32, 2, seed=1234)),
    (2**22 + 1, [1], batch(64, data_seed=0)),
    (10_000_000, [0, 2], batch(256)),
    (10_000_000, [1], batch(256, train_sampling_strategy="sequential")),
]
THREE_FILES = [{"path": "texts.jsonl"}, {"path": "ids.jsonl"}, {"path": "texts.txt"}]
STREAM = {"streaming": True, "max_steps": 40, "block_size": 16}
ORDERS_OF_RUNS = [
    {"epochs": [0, 1], "given": batch(4, train_file="texts.jsonl", block_size=16, validation_split_percentage=20)},
    {"epochs": [0, 1], "given": batch(3, train_file="ids.jsonl", block_size=8, max_train_samples=20)},
    {"epochs": [0, 1, 5], "given": batch(4, train_file=MIXTURE, block_size=16)},
    {"epochs": [0, 1], "given": batch(4, train_file=THREE_FILES, block_size=16, seed=5, dataloader_drop_last=False)},
    {"epochs": [0, 1], "given": batch(4, train_file=MIXTURE, block_size=16, train_sampling_strategy="sequential")},
    {"epochs": [1], "given": batch(1, train_file=MIXTURE, block_size=16, train_sampling_strategy="group_by_length")},
    {"epochs": [0, 1], "given": batch(2, train_file=MIXTURE, block_size=16, max_train_samples=15)},
    {"epochs": [0], "given": batch(4, train_file="texts.jsonl", shuffle_buffer=7, **STREAM)},
    {"epochs": [0], "given": batch(4, train_file=MIXTURE, shuffle_buffer=50, data_seed=9, **STREAM)},
    {"epochs": [0], "given": batch(4, train_file=THREE_FILES, shuffle_buffer=9, **STREAM)},
    {
        "epochs": [0],
        "random_ids": [["a.parquet", 7000, 1999], ["b.parquet", 3000, 1999]],  # 10 million samples of 2 tokens
        "given": batch(
            8,
            train_file=[{"path": "a.parquet", "weight": 1}, {"path": "b.parquet", "weight": 1}],
            packing=True,
            block_size=2,
            max_steps=10,
        ),
    },
]


def orders():
    facts = {"rows": [], "runs": []}
    for size, epochs, given in ORDERS_OF_ROWS:
        case = {"size": size, "epochs": epochs, "given": given}
        facts["rows"].append({"case": case, "order": in_scratch_folder(observe.order_of_rows, **case)})
    for case in ORDERS_OF_RUNS:
        facts["runs"].append({"case": case, "order": in_scratch_folder(observe.order_of_a_run, **case)})
    write_facts(FACTS / "orders.json", facts)


FOLDER_SETTINGS = {"train_file": "ids.jsonl", "per_device_train_batch_size": 2}
FOLDERS = [
    {},
    # None of these is part of the identity.
    {"fast": True, "logging_steps": 1, "save_steps": 5, "validation_file": "held.jsonl", "spike_guard": "skip"},
    {"per_device_train_batch_size": 1, "global_batch_size": 2, "activation_checkpointing": True},
    # Each of these gives a key the value that it would have had, or nearly so.
    {"warmup_steps": 0, "bf16": False, "fp16": False, "dtype": "float32"},
    {"weight_decay": 0.01, "adam_beta1": 0.9},
    {"learning_rate": 1, "seed": 1, "data_seed": 2, "max_grad_norm": -1, "adam_beta2": 0.9, "adam_epsilon": 1e-6},
    {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-6}, "warmup_ratio": 0.1},
    {"optim": "muon", "max_steps": 7, "label_smoothing_factor": 0.1, "neftune_noise_alpha": 5},
    {"optim": "sgd", "max_tokens": 500, "dataloader_drop_last": False, "average_tokens_across_devices": False},
    {"bf16": True, "dtype": "bfloat16", "num_train_epochs": 1.5, "gradient_accumulation_steps": 2},
    {"lora_r": 2, "lora_alpha": 8, "lora_dropout": 0.1, "lora_target_modules": ["q_proj"]},
    {"num_epochs": 1, "max_steps": 100, "group_by_length": True},
    {"packing": True, "block_size": 16, "isolate_documents": True, "max_train_samples": 6},
    {"train_file": "texts.jsonl", "block_size": 16, "validation_split_percentage": 10},
    {"train_file": "chats.jsonl", "chat_template": "chatml", "assistant_only_loss": True},
    {"train_file": MIXTURE, "block_size": 16},
    {"train_file": MIXTURE, "shuffle_buffer": 5, **STREAM},
    {"objects": ["model", "Dataset"]},
    {"objects": ["IterableDataset"], "shuffle_buffer": 5, **STREAM},
    {"config_overrides": "attention_dropout=0.1"},
    {"model_name_or_path": None, "config_name": "base", "train_file": "texts.jsonl", "block_size": 16},
    {
        "model_name_or_path": None,
        "config_name": "base",
        "train_tokenizer_vocab_size": 270,
        "train_file": "texts.jsonl",
        "block_size": 16,
    },
]


def folders():
    _, base = in_scratch_folder(observe.default_folder, FOLDER_SETTINGS)
    cases = []
    for given in FOLDERS:
        folder, identity = in_scratch_folder(observe.default_folder, {**FOLDER_SETTINGS, **given})
        cases.append({"given": given, "folder": folder, "changes": changes(base, identity)})
    write_facts(FACTS / "folders.json", {"settings": FOLDER_SETTINGS, "identity": base, "cases": cases})


TEXT_FILES = [f"texts.{suffix}" for suffix in ("jsonl", "json", "csv", "tsv", "txt", "parquet", "arrow")]
ENCODED_FILES = [*(f"texts.jsonl.{suffix}" for suffix in ("gz", "bz2", "xz", "zst")), "utf16.jsonl"]
STORES = [
    {"train_file": TEXT_FILES},
    {"train_file": ENCODED_FILES},
    {"train_file": "texts.txt", "text_split": "line"},
    {"train_file": "texts.txt", "text_split": "paragraph"},
    {"train_file": "body.jsonl", "text_column": "body"},
    {"train_file": "bad.jsonl", "skip_bad_rows": True},
    {"train_file": ["ids.jsonl", "padded.jsonl", "labelled.jsonl", "labelled.parquet", "labelled.arrow"]},
    {"train_file": "labelled.jsonl", "packing": True},
    {
        "train_file": "ids.jsonl",
        "model_name_or_path": None,
        "config_name": "base",
        "config_overrides": {"vocab_size": 70_000},
    },
    {"train_file": ["chats.jsonl", "chats.parquet", "chats.arrow"]},
    {"train_file": "chats.jsonl", "chat_template": "chatml"},
    {"train_file": "chats.jsonl", "chat_template": "chatml", "assistant_only_loss": True},
    {"train_file": ["calls.parquet", "calls.arrow"]},
    {"train_file": "texts.jsonl", "objects": ["Dataset"]},
    {"train_file": "chats.jsonl", "objects": ["IterableDataset"]},
    {"train_file": "labelled.jsonl", "objects": ["list"]},
]


def stores():
    cases = [{"given": given, "found": in_scratch_folder(observe.token_store, given)} for given in STORES]
    write_facts(FACTS / "stores.json", {"cases": cases})


def records():
    given = {
        "train_file": MIXTURE,
        "validation_file": {"NAME": "held.jsonl"},
        "block_size": 16,
        "learning_rate": 0.01,
        "logging_steps": 2,
        "sample_prompts": ["the cat"],
        "sample_max_new_tokens": 2,
        "per_device_train_batch_size": 12,
        "project": "pins",
    }
    write_facts(FACTS / "records.json", {"given": given, **in_scratch_folder(observe.records, given)})


PARTS = [
    inputs,
    chat_inputs,
    first_runs,
    later_runs,
    chat_runs,
    names,
    arguments,
    rows,
    orders,
    folders,
    stores,
    records,
    large_runs,
    random_runs,
]

if __name__ == "__main__":
    if Path(hf_clm.__file__).parent.parent == observe.HERE.parent.parent:
        sys.exit("This is the present code. Put a release's on PYTHONPATH.")
    by_name = {part.__name__.replace("_", "-"): part for part in PARTS}
    for part_name in sys.argv[1:]:
        by_name[part_name]()
