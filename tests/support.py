"""Tiny real models and data, real launches, and a plain PyTorch loop to compare with."""

import contextlib
import dataclasses
import json
import os
import random
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.forked import Ranks

ROOT = Path(__file__).parent.parent
VOCABULARY = 97
WORDS = "the a cat dog bird sat ran flew on under over mat log tree and then café 東京 quietly".split()  # noqa: SIM905
# As most models' own templates, it has no {% generation %} tags.
UNTAGGED_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ eos_token }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_COMMON = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 64, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None,
}  # fmt: skip
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_BY_MODEL_TYPE = {"gpt2": _NO_DROPOUT, "gptj": {**_NO_DROPOUT, "rotary_dim": 4}, "phi": {"num_key_value_heads": 4}}


def tiny_config(kind, **changes):
    defaults = AutoConfig.for_model(kind)
    common = {key: value for key, value in _COMMON.items() if hasattr(defaults, key)}
    if "head_dim" in defaults.to_dict():
        common["head_dim"] = 8
    return AutoConfig.for_model(kind, **{**common, **_BY_MODEL_TYPE.get(kind, {}), **changes})


def tiny_model(kind, seed=0, **changes):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(tiny_config(kind, **changes))


def texts(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(5, 60))) + "." for _ in range(count)]


@cache
def tiny_tokenizer():
    from hf_clm.model.tokenizer import from_bpe, train_bpe

    return from_bpe(train_bpe(texts(200), 300))


def id_rows(count, shortest=3, longest=20, seed=0):
    """Rows that count up in threes, with a little noise, so that a tiny model can learn them."""
    draw = random.Random(seed)
    starts_and_lengths = [(draw.randrange(VOCABULARY), draw.randint(shortest, longest)) for _ in range(count)]
    rows = []
    for start, length in starts_and_lengths:
        row = []
        for position in range(length):
            noise = 1 if draw.random() < 0.1 else 0
            row.append((start + 3 * position + noise) % VOCABULARY)
        rows.append(row)
    return rows


def write_jsonl(path, rows):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    records = [{"input_ids": row} if isinstance(row, list) else row for row in rows]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def standard_settings(base, folder):
    return {
        "model_name_or_path": base, "train_file": write_jsonl(folder / "rows.jsonl", id_rows(50)),
        "validation_file": write_jsonl(folder / "held.jsonl", id_rows(7, seed=1)), "output_dir": str(folder / "out"),
        "per_device_train_batch_size": 2, "global_batch_size": 8, "per_device_eval_batch_size": 2,
        "num_train_epochs": 2,
        "learning_rate": 1e-3, "max_grad_norm": 0.3, "adam_epsilon": 1e-6, "logging_steps": 1, "use_cpu": True,
    }  # fmt: skip


def without(settings, *keys):
    return {key: value for key, value in settings.items() if key not in keys}


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def distance(one, other):
    """The largest difference in any weight. Each side is a model's folder or its weights."""
    if not isinstance(one, dict):
        one = weights(one)
    if not isinstance(other, dict):
        other = weights(other)
    assert one and one.keys() <= other.keys()
    return max(float((one[name] - other[name]).abs().max()) for name in one)


def lines(folder, name="metrics.jsonl"):
    return [json.loads(line) for line in Path(folder, name).read_text().splitlines()]


def logged(folder, metric):
    return [line[metric] for line in lines(folder) if metric in line]


def read(folder, name):
    return json.loads(Path(folder, name).read_text())


def contents(folder):
    """Each file's bytes and time of change, for showing that nothing has touched it."""
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def summed_loss(model, rows):
    """Each row on its own, so with no padding at all."""
    return sum(
        F.cross_entropy(model(torch.tensor([row])).logits[0, :-1], torch.tensor(row[1:]), reduction="sum")
        for row in rows
    )


def mean_loss(model, rows):
    model = AutoModelForCausalLM.from_pretrained(model) if isinstance(model, str | Path) else model
    with torch.no_grad():
        return float(summed_loss(model.eval(), rows)) / sum(len(row) - 1 for row in rows)


def plain_loop(model, rows, batch, accumulation, epochs, rate):
    """The legacy recipe on rows of one length, in order. Returns each step's (loss, rate, beta1)."""
    steps = len(rows) // (batch * accumulation)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, betas=(0.9, 0.98), eps=1e-8, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, steps * epochs, pct_start=0.01, anneal_strategy="linear", div_factor=25, final_div_factor=10
    )
    batches = torch.tensor(rows[: steps * batch * accumulation]).view(steps, accumulation, batch, -1)
    history = []
    for step in batches.repeat(epochs, 1, 1, 1):
        losses = [model.train()(ids, labels=ids).loss / accumulation for ids in step]
        for loss in losses:
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        history.append(
            (
                sum(loss.item() for loss in losses),
                optimizer.param_groups[0]["lr"],
                optimizer.param_groups[0]["betas"][0],
            )
        )
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return history


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(processes):
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc_per_node",
        str(processes),
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        str(free_port()),
    ]


def command(settings, processes=0, target=("-m", "hf_clm.run")):
    """With `processes`, under torchrun."""
    file = Path(f"settings-{len(list(Path().glob('settings-*')))}.json")
    file.write_text(json.dumps(settings))
    return [*(torchrun(processes) if processes else [sys.executable]), *target, str(file)]


@contextlib.contextmanager
def started(arguments, **environment):
    """Yields the running process, and kills it and its children if they outlive the block."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for child in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with contextlib.suppress(psutil.Error):
                        child.kill()


def finish(arguments, status=0, **environment):
    """Runs a command to its end, checks its exit status, and returns what it printed."""
    with started(arguments, **environment) as process:
        output = process.communicate(timeout=600)[0]
    assert process.returncode == status, output
    return output


def launch(settings, processes=0, status=0, **environment):
    """Trains in new interpreters, which import for seconds. Unless their start or exit matters, use `forked`."""
    return finish(command(settings, processes), status, **environment)


def forked(settings, processes=0, target=("-m", "hf_clm.run"), status=0, **environment):
    """As `launch`, but without the launcher and the slow imports, so no variable that is read on import counts."""
    log = Path(f"output-{len(list(Path().glob('output-*')))}.txt")
    _python, *arguments = command(settings, target=target)
    ranks = Ranks(arguments, folder=Path(), log=log, processes=processes, environment=environment)
    assert ranks.wait() == status, log.read_text()
    return log.read_text()


def script(source):
    """A launch target that is `source`, run with the settings as `settings`."""
    head = "import json, os, sys, signal, torch, transformers, hf_clm\nsettings = json.load(open(sys.argv[1]))\n"
    Path("script.py").write_text(head + source)
    return ["script.py"]


def give_the_cpu(monkeypatch, **decisions):
    """Makes runs take the CPU for a device with these abilities."""
    from hf_clm.system import device

    monkeypatch.setattr(device, "describe", lambda place: dataclasses.replace(device.cpu(), **decisions))


def setup_for(model, args, workload, device=None):
    """What the speed-ups see of a run, perhaps as if it had another device."""
    from hf_clm.backends import backend_for
    from hf_clm.config.recipe import Recipe
    from hf_clm.speed.speed_up import Setup

    recipe = Recipe.of(args)
    recipe = dataclasses.replace(recipe, device=device or recipe.device)
    return Setup(model=model, args=args, recipe=recipe, backend=backend_for(args), workload=workload)


def zero(stage, **more):
    """A DeepSpeed config. Without the threshold of 0, ZeRO-3 would leave a tiny model's weights whole."""
    return {"zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **more}}
