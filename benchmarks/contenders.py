"""One training run of one contender. All get the same rows in the same order."""

import dataclasses
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    PreTrainedModel,
    Trainer,
    TrainingArguments,
)

import hf_clm
from benchmarks import real_data
from benchmarks.harness import peak_resident_bytes
from benchmarks.real_data import Row
from benchmarks.workloads import WITH_MICRO_BATCH, WORKLOADS, Workload
from hf_clm.callbacks.stopwatch import StopwatchCallback
from hf_clm.model.anatomy import flops_per_token
from hf_clm.speed import startup_check
from hf_clm.speed.gauges import best_matmul_flops
from hf_clm.speed.probe import Probe
from hf_clm.system.device import expected_device
from hf_clm.system.types import JsonObject

DEVICE = expected_device(use_cpu=False)
GPU = not DEVICE.is_cpu


def run(
    name: str,
    contender: str,
    steps: int,
    planned_steps: int,
    shared: JsonObject,
    ours: JsonObject,
    chats: str | None,
) -> dict[str, float]:
    """Time `steps` steps of a run that is set up for `planned_steps`. `shared` are settings for every Trainer."""
    workload = WORKLOADS[name]
    stopwatch = _StopwatchWithMemory(DEVICE, steps, warm_up=max(1, steps // 3))
    settings = {
        "per_device_train_batch_size": workload.batch,
        "gradient_accumulation_steps": workload.accumulation,
        "max_steps": planned_steps,
        "train_sampling_strategy": "sequential",
        **shared,
    }
    global_batch = _global_batch(settings)
    contender, _, micro_batch = contender.partition(WITH_MICRO_BATCH)
    if micro_batch:
        settings |= _in_micro_batches(int(micro_batch), global_batch)
        workload = dataclasses.replace(workload, merged=int(micro_batch))
    rows = _rows(workload, (steps + 1) * global_batch, chats)
    check_seconds = _time_the_startup_check()
    with tempfile.TemporaryDirectory() as folder:
        settings["output_dir"] = f"{folder}/out"
        if contender == "hf-clm":
            model = _train_ours(workload, rows, settings | ours, stopwatch=stopwatch, folder=Path(folder))
        elif contender == "legacy loop":
            model = _train_legacy(workload, rows, stopwatch=stopwatch, folder=Path(folder))
        else:
            model = _train_peer(workload, rows, settings, stopwatch=stopwatch, contender=contender)
    timed_rows = rows[stopwatch.warm_up * global_batch : steps * global_batch]
    lengths = [len(row["input_ids"]) for row in timed_rows]
    return {
        "tokens_per_second": sum(lengths) / stopwatch.seconds,
        "flops": sum(length * flops_per_token(model, length) for length in lengths) / stopwatch.seconds,
        "peak_bytes": _peak_bytes(),
        "peak_bytes_in_training": stopwatch.peak_bytes,
        "first_step": stopwatch.finished[1] - psutil.Process().create_time(),
        "check": sum(check_seconds),
    }


def _peak_bytes() -> int:
    return torch.cuda.max_memory_allocated() if GPU else peak_resident_bytes()


class _StopwatchWithMemory(StopwatchCallback):
    """Notes the peak before the model is saved. Only hf-clm then merges its adapters and reads the result back."""

    peak_bytes = 0

    def after_step(self, step: int) -> None:
        super().after_step(step)
        if step == self.steps:
            self.peak_bytes = _peak_bytes()


def _global_batch(settings: JsonObject) -> int:
    return settings["per_device_train_batch_size"] * settings["gradient_accumulation_steps"]


def _in_micro_batches(size: int, global_batch: int) -> JsonObject:
    if global_batch % size:
        raise ValueError(f"micro-batches of {size} do not make a global batch of {global_batch}")
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": global_batch // size}


def _time_the_startup_check() -> list[float]:
    """The list will hold the seconds of each of its calls. Compiling is left out, since the run needs that anyway."""
    seconds = []

    def timed(function: Callable, *, compiles: bool = False) -> Callable:
        def call(*arguments: object) -> object:
            started = time.perf_counter()
            compiled_before = _compile_seconds()
            try:
                return function(*arguments)
            finally:
                compiling = _compile_seconds() - compiled_before if compiles else 0
                seconds.append(time.perf_counter() - started - compiling)

        return call

    Probe.logit_transform = timed(Probe.logit_transform)
    startup_check.check_eager = timed(startup_check.check_eager)
    startup_check.check_compiled = timed(startup_check.check_compiled, compiles=True)
    return seconds


def _compile_seconds() -> float:
    return torch._dynamo.utils.calculate_time_spent()["total_wall_time"]


def best_matmul() -> dict[str, float]:
    return {"flops": best_matmul_flops(DEVICE, torch.bfloat16 if DEVICE.bf16 else torch.float32)}


def _rows(workload: Workload, count: int, chats: str | None) -> list[Row]:
    if workload.pretrained and workload.lora_rank:
        return real_data.chats(workload.pretrained, count, workload.block, chats)
    if workload.pretrained:
        return real_data.packed_text(workload.pretrained, count, workload.block)
    ids = np.random.RandomState(0).randint(workload.config["vocab_size"], size=(count, workload.block))
    return [{"input_ids": row} for row in ids.tolist()]


def _model(workload: Workload) -> PreTrainedModel:
    if not workload.pretrained:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(workload.model_type, **workload.config))
    model = AutoModelForCausalLM.from_pretrained(workload.pretrained, dtype=torch.float32, **_quantizing(workload))
    if not workload.lora_rank:
        return model
    from peft import LoraConfig, get_peft_model

    rank = workload.lora_rank
    config = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    return get_peft_model(model, config)


def _quantizing(workload: Workload) -> dict[str, object]:
    """It computes in bfloat16 only where that is fast: on a CPU without it, a matmul takes ten times as long."""
    if not workload.bits:
        return {}
    settings = BitsAndBytesConfig(
        load_in_4bit=workload.bits == 4,
        load_in_8bit=workload.bits == 8,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.bfloat16 if DEVICE.bf16 else torch.float32,
    )
    return {"quantization_config": settings, "device_map": {"": DEVICE.place}}


def _train_ours(
    workload: Workload, rows: list[Row], settings: JsonObject, *, stopwatch: StopwatchCallback, folder: Path
) -> PreTrainedModel:
    if settings.get("isolate_documents"):  # Each block then holds four documents.
        quarters = np.array([row["input_ids"] for row in rows]).reshape(-1, workload.block // 4)
        rows = [{"input_ids": ids} for ids in quarters.tolist()]
        settings = {**settings, "packing": True, "block_size": workload.block}
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if workload.pretrained:
        settings = {**settings, "model_name_or_path": workload.pretrained, "lora_r": workload.lora_rank}
        if workload.bits:
            settings[f"load_in_{workload.bits}bit"] = True
    else:
        settings = {
            **settings,
            "model_type": workload.model_type,
            "config_overrides": workload.config,
            "cache_dir": str(folder),
        }
    return hf_clm.train(settings, train_file=str(folder / "rows.jsonl"), callbacks=[stopwatch]).model


def _train_legacy(
    workload: Workload, rows: list[Row], *, stopwatch: StopwatchCallback, folder: Path
) -> PreTrainedModel:
    """The loop of the accelerate script that hf-clm replaces."""
    from accelerate import Accelerator

    accelerator = Accelerator()
    model = _model(workload)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, max_lr=5e-5, total_steps=1000, pct_start=0.01, anneal_strategy="linear", final_div_factor=10
    )
    model, optimizer = accelerator.prepare(model, optimizer)
    all_ids = torch.tensor([row["input_ids"] for row in rows])
    by_step = all_ids.view(-1, workload.accumulation, workload.batch, workload.block)
    for step, micro_batches in enumerate(by_step[: stopwatch.steps], start=1):
        for ids in micro_batches.to(accelerator.device):
            accelerator.backward(model(ids, labels=ids).loss / workload.accumulation)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        stopwatch.after_step(step)
    accelerator.unwrap_model(model).save_pretrained(folder)
    return model


def _train_peer(
    workload: Workload, rows: list[Row], settings: JsonObject, *, stopwatch: StopwatchCallback, contender: str
) -> PreTrainedModel:
    settings = {**settings, "bf16": DEVICE.bf16, "use_cpu": not GPU}
    if contender != "stock Trainer":
        settings["logging_nan_inf_filter"] = False  # It waits for the device after each micro-batch.
        if GPU:
            settings |= _in_micro_batches(workload.merged, _global_batch(settings))
    if contender.startswith("TRL"):
        settings["padding_free"] = contender == "TRL, padding_free"
        if not GPU:  # By default TRL pads to a multiple of 128, which only cuDNN gains by.
            settings["pad_to_multiple_of"] = None
        trainer = _trl_trainer(workload, rows, settings, stopwatch=stopwatch)
    else:
        args = TrainingArguments(
            **settings, torch_compile=contender == "Trainer, compiled", use_liger_kernel=contender == "Trainer, Liger"
        )
        trainer = Trainer(
            _model(workload), args, data_collator=hf_clm.ClmCollator(), train_dataset=rows, callbacks=[stopwatch]
        )
    trainer.train()
    trainer.save_model()
    return trainer.model


def _trl_trainer(workload: Workload, rows: list[Row], settings: JsonObject, *, stopwatch: StopwatchCallback) -> Trainer:
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"<end>": 0})), eos_token="<end>")
    args = SFTConfig(**settings, max_length=None, gradient_checkpointing=False, activation_checkpointing=False)
    return SFTTrainer(
        _model(workload), args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, callbacks=[stopwatch]
    )
