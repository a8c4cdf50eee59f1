"""One training run of one contender. All get the same rows in the same order."""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, Trainer, TrainingArguments

from benchmarks import real_data
from benchmarks.harness import peak_resident_bytes
from benchmarks.real_data import Row
from benchmarks.workloads import WORKLOADS, Workload
from hf_clm import ClmCollator
from hf_clm.callbacks.stopwatch import StopwatchCallback
from hf_clm.model.anatomy import flops_per_token
from hf_clm.speed import startup_check
from hf_clm.speed.gauges import best_matmul_flops
from hf_clm.speed.probe import Probe
from hf_clm.system.device import expected_device

DEVICE = expected_device(use_cpu=False)
GPU = not DEVICE.is_cpu


def run(
    name: str,
    contender: str,
    steps: int,
    planned_steps: int,
    shared: dict[str, Any],
    ours: dict[str, Any],
    chats: str | None,
) -> dict[str, float]:
    """Time `steps` steps of a run that is set up for `planned_steps`. `shared` are settings for every Trainer."""
    work, clock = WORKLOADS[name], StopwatchCallback(DEVICE, steps, warm_up=max(1, steps // 3))
    settings = {"per_device_train_batch_size": work.batch, "gradient_accumulation_steps": work.accumulation}
    settings |= {"max_steps": planned_steps, "train_sampling_strategy": "sequential", **shared}
    batch = settings["per_device_train_batch_size"] * settings["gradient_accumulation_steps"]
    rows = _rows(work, (steps + 1) * batch, chats)
    checking = _time_the_startup_check()
    with tempfile.TemporaryDirectory() as folder:
        settings["output_dir"] = f"{folder}/out"
        if contender == "hf-clm":
            model = _ours(work, rows, {**settings, **ours}, clock, Path(folder))
        elif contender == "legacy loop":
            model = _legacy(work, rows, clock, folder)
        else:
            model = _peer(contender, work, rows, settings, clock)
    lengths = [len(row["input_ids"]) for row in rows[clock.warm_up * batch : steps * batch]]
    return {
        "tokens_per_second": sum(lengths) / clock.seconds,
        "flops": sum(length * flops_per_token(model, length) for length in lengths) / clock.seconds,
        "peak_bytes": torch.cuda.max_memory_allocated() if GPU else peak_resident_bytes(),
        "first_step": clock.finished[1] - psutil.Process().create_time(),
        "check": sum(checking),
    }


def _time_the_startup_check() -> list[float]:
    """The list will hold the seconds of each of its steps. Compiling is left out, since the run needs that anyway."""
    seconds = []

    def timed(function: Callable) -> Callable:
        def call(*arguments: object) -> object:
            started, compiling = time.perf_counter(), _compile_seconds()
            try:
                return function(*arguments)
            finally:
                compiled = _compile_seconds() - compiling if function.__name__ == "check_compiled" else 0
                seconds.append(time.perf_counter() - started - compiled)

        return call

    for owner, name in ((Probe, "logit_transform"), (startup_check, "check_eager"), (startup_check, "check_compiled")):
        setattr(owner, name, timed(getattr(owner, name)))
    return seconds


def _compile_seconds() -> float:
    return torch._dynamo.utils.calculate_time_spent()["total_wall_time"]


def best_matmul() -> dict[str, float]:
    return {"flops": best_matmul_flops(DEVICE, torch.bfloat16 if DEVICE.bf16 else torch.float32)}


def _rows(work: Workload, count: int, chats: str | None) -> list[Row]:
    if work.pretrained and work.lora_rank:
        return real_data.chats(work.pretrained, count, work.block, chats)
    if work.pretrained:
        return real_data.packed_text(work.pretrained, count, work.block)
    ids = np.random.RandomState(0).randint(work.config["vocab_size"], size=(count, work.block))
    return [{"input_ids": row} for row in ids.tolist()]


def _model(work: Workload) -> PreTrainedModel:
    if not work.pretrained:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(work.model_type, **work.config))
    model = AutoModelForCausalLM.from_pretrained(work.pretrained, dtype=torch.float32)
    if not work.lora_rank:
        return model
    from peft import LoraConfig, get_peft_model

    rank = work.lora_rank
    return get_peft_model(
        model, LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    )


def _ours(
    work: Workload, rows: list[Row], settings: dict[str, Any], clock: StopwatchCallback, folder: Path
) -> PreTrainedModel:
    import hf_clm

    if settings.get("isolate_documents"):
        quarters = np.array([row["input_ids"] for row in rows]).reshape(-1, work.block // 4)
        rows = [{"input_ids": ids} for ids in quarters.tolist()]
        settings = {**settings, "packing": True, "block_size": work.block}
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if work.pretrained:
        settings = {**settings, "model_name_or_path": work.pretrained, "lora_r": work.lora_rank}
    else:
        settings = {
            **settings,
            "model_type": work.model_type,
            "config_overrides": work.config,
            "cache_dir": str(folder),
        }
    return hf_clm.train(settings, train_file=str(folder / "rows.jsonl"), callbacks=[clock]).model


def _legacy(work: Workload, rows: list[Row], clock: StopwatchCallback, folder: str) -> PreTrainedModel:
    from accelerate import Accelerator

    accelerator, model = Accelerator(), _model(work)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 5e-5, 1000, pct_start=0.01, anneal_strategy="linear", final_div_factor=10
    )
    model, optimizer = accelerator.prepare(model, optimizer)
    batches = torch.tensor([row["input_ids"] for row in rows]).view(-1, work.accumulation, work.batch, work.block)
    for number, step in enumerate(batches[: clock.steps], 1):
        for ids in step.to(accelerator.device):
            accelerator.backward(model(ids, labels=ids).loss / work.accumulation)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        clock.after_step(number)
    accelerator.unwrap_model(model).save_pretrained(folder)
    return model


def _peer(
    contender: str, work: Workload, rows: list[Row], settings: dict[str, Any], clock: StopwatchCallback
) -> PreTrainedModel:
    settings = {**settings, "bf16": DEVICE.bf16, "use_cpu": not GPU}
    if contender != "stock Trainer":
        settings["logging_nan_inf_filter"] = False  # it waits for the device after each micro-batch
    if contender != "stock Trainer" and GPU:
        total = settings["per_device_train_batch_size"] * settings["gradient_accumulation_steps"]
        settings |= {"per_device_train_batch_size": work.merged, "gradient_accumulation_steps": total // work.merged}
    if contender.startswith("TRL"):
        trainer = _trl(work, rows, {**settings, "padding_free": contender == "TRL, padding_free"}, clock)
    else:
        args = TrainingArguments(
            **settings, torch_compile=contender == "Trainer, compiled", use_liger_kernel=contender == "Trainer, Liger"
        )
        trainer = Trainer(_model(work), args, ClmCollator(), rows, callbacks=[clock])
    trainer.train()
    trainer.save_model()
    return trainer.model


def _trl(work: Workload, rows: list[Row], settings: dict[str, Any], clock: StopwatchCallback) -> Trainer:
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"<end>": 0})), eos_token="<end>")
    args = SFTConfig(**settings, max_length=None, gradient_checkpointing=False, activation_checkpointing=False)
    return SFTTrainer(
        _model(work), args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, callbacks=[clock]
    )
