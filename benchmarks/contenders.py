"""One training run of one contender."""

import json
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from .harness import peak_resident_bytes
from .workloads import WORKLOADS, Workload

GPU = torch.cuda.is_available()


class Clock(TrainerCallback):
    def __init__(self, steps: int) -> None:
        self.steps, self.ticks = steps, []

    def tick(self) -> None:
        if GPU:
            torch.cuda.synchronize()
        self.ticks.append(time.time())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.tick()
        control.should_training_stop |= state.global_step >= self.steps


def run(
    name: str, contender: str, steps: int, planned_steps: int, shared: dict[str, Any], ours: dict[str, Any]
) -> dict[str, float]:
    """Time `steps` steps of a run that is set up for `planned_steps`. `shared` are settings for every Trainer."""
    work, clock = WORKLOADS[name], Clock(steps)
    batch = shared.get("per_device_train_batch_size", work.batch) * shared.get(
        "gradient_accumulation_steps", work.accumulation
    )
    rows = np.random.RandomState(0).randint(work.config["vocab_size"], size=((steps + 1) * batch, work.block))
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": f"{folder}/out",
            "max_steps": planned_steps,
            "per_device_train_batch_size": work.batch,
        }
        settings |= {"gradient_accumulation_steps": work.accumulation, **shared}
        if contender == "hf-clm":
            _ours(work, rows, {**settings, **ours}, clock, Path(folder))
        elif contender == "legacy loop":
            _legacy(work, rows, clock, folder)
        else:
            _peer(contender, work, rows, settings, clock)
    steady = statistics.median(later - earlier for earlier, later in pairwise(clock.ticks[steps // 4 :]))
    return {
        "tokens_per_second": batch * work.block / steady,
        "peak_bytes": torch.cuda.max_memory_allocated() if GPU else peak_resident_bytes(),
        "first_step": clock.ticks[0] - psutil.Process().create_time(),
    }


def _model(work: Workload) -> Any:
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(work.model_type, **work.config))


def _ours(work: Workload, rows: np.ndarray, settings: dict[str, Any], clock: Clock, folder: Path) -> None:
    import hf_clm

    if settings.get("isolate_documents"):
        rows, settings = rows.reshape(-1, work.block // 4), {**settings, "packing": True, "block_size": work.block}
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))
    hf_clm.train(
        settings,
        model_type=work.model_type,
        config_overrides=work.config,
        train_file=str(folder / "rows.jsonl"),
        cache_dir=str(folder),
        callbacks=[clock],
    )


def _legacy(work: Workload, rows: np.ndarray, clock: Clock, folder: str) -> None:
    from accelerate import Accelerator

    accelerator, model = Accelerator(), _model(work)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 5e-5, 1000, pct_start=0.01, anneal_strategy="linear", final_div_factor=10
    )
    model, optimizer = accelerator.prepare(model, optimizer)
    for step in torch.from_numpy(rows).view(-1, work.accumulation, work.batch, work.block)[: clock.steps]:
        for ids in step.to(accelerator.device):
            accelerator.backward(model(ids, labels=ids).loss / work.accumulation)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        clock.tick()
    accelerator.unwrap_model(model).save_pretrained(folder)


def _peer(contender: str, work: Workload, rows: np.ndarray, settings: dict[str, Any], clock: Clock) -> None:
    settings = {**settings, "bf16": GPU, "use_cpu": not GPU}
    if contender != "stock Trainer" and GPU:
        total = settings["per_device_train_batch_size"] * settings["gradient_accumulation_steps"]
        settings |= {"per_device_train_batch_size": work.merged, "gradient_accumulation_steps": total // work.merged}
    if contender == "TRL":
        from datasets import Dataset
        from tokenizers import Tokenizer, models
        from transformers import PreTrainedTokenizerFast
        from trl import SFTConfig, SFTTrainer

        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer(models.WordLevel({"<end>": 0})), eos_token="<end>"
        )
        args = SFTConfig(**settings, max_length=None, gradient_checkpointing=False, activation_checkpointing=False)
        trainer = SFTTrainer(
            _model(work),
            args,
            train_dataset=Dataset.from_dict({"input_ids": rows}),
            processing_class=tokenizer,
            callbacks=[clock],
        )
    else:
        args = TrainingArguments(
            **settings, torch_compile=contender == "Trainer, compiled", use_liger_kernel=contender == "Trainer, Liger"
        )
        dataset = [{"input_ids": row, "labels": row} for row in torch.from_numpy(rows)]
        trainer = Trainer(_model(work), args, train_dataset=dataset, callbacks=[clock])
    trainer.train()
    trainer.save_model()
