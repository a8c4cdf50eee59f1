"""TrainingArguments with our options and our defaults.

A default that depends on whether the user gave the key is declared as None and settled in `__post_init__`.
"""

import dataclasses
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

import torch
from transformers import TrainingArguments
from transformers.trainer_utils import IntervalStrategy, SaveStrategy, SchedulerType
from transformers.training_args import OptimizerNames

from hf_clm.config import accelerate_launch, deepspeed_file, launch
from hf_clm.config.option import option
from hf_clm.errors import UserError
from hf_clm.system import internals
from hf_clm.system.device import Device, device_at, expected_device, has_accelerator


class OurChoice(StrEnum):
    """Values that Trainer's enums lack."""

    ONECYCLE = "onecycle"
    MUON = "muon"


@dataclass(repr=False)
class ClmTrainingArguments(TrainingArguments):
    recipe: Literal["onecycle", "trainer"] = option(
        "onecycle", "trainer restores Trainer's optimizer, schedule, last-batch, precision and output-folder defaults."
    )
    global_batch_size: int | None = option(
        None, "Samples per optimizer step over all processes. Sets the accumulation.", at_least=1
    )
    max_tokens: int | None = option(None, "Train on this many tokens, such as 2e9. Sets max_steps.", at_least=1)
    max_steps_caps_epochs: bool = option(
        False, "End at the earlier of num_train_epochs and max_steps. On for files that have num_epochs."
    )
    weight_decay_scope: Literal["all", "matrices"] | None = option(
        None, "Decay every parameter, or spare norms and biases. Default: all, but matrices if weight_decay is given."
    )
    cycle_beta1: bool | None = option(
        None, "Cycle Adam's beta1 0.95 → 0.85 → 0.95. Default: on under onecycle, unless adam_beta1 is given."
    )
    export_epochs: bool = option(True, "Export the model to epoch-N after each whole epoch.")
    sample_prompts: list[str] | None = option(None, "Prompts that the model continues at each evaluation.")
    sample_max_new_tokens: int = option(64, "The length of each sample.", at_least=1)
    eval_metrics: list[str] | None = option(
        None, "Further `evaluate` modules, by name or path, given predicted and true ids. Their code is run."
    )

    fast: bool = option(True, "Use the tuned path. false runs the model's own forward and backward.")
    fused_loss: bool = option(True, "Compute the head's loss in chunks, never holding all the logits.")
    merge_micro_batches: Literal["auto"] | int = option(
        "auto", "Run this many micro-batches as one pass. auto takes the most that fit on a GPU.", at_least=1
    )
    fp8: bool | Literal["emulate"] = option(False, "Float8 matmuls through torchao. emulate runs anywhere, slowly.")
    profile_steps: int = option(0, "Profile this many steps, after two of warm-up, and write a trace.", at_least=0)

    save_minutes: float = option(30.0, "Checkpoint at least this often. 0 turns the timer off.", at_least=0)
    max_minutes: float | None = option(None, "Save and exit with status 0 this long after launch.", above=0)
    overwrite_output_dir: bool = option(False, "With resume_from_checkpoint: false, remove the old run and start over.")
    spike_guard: Literal["off", "skip", "rollback"] = option(
        "off",
        "On a gradient spike, skip the step or return to the last checkpoint. Non-finite steps are always skipped.",
    )
    spike_factor: float = option(10.0, "A spike is a gradient norm this many times the recent median.", above=1)
    max_rollbacks: int = option(3, "How often a run may roll back before it stops.", at_least=0)

    # Trainer's own options, where our default differs.
    output_dir: str | None = option(None, "The run folder is output_dir/run_name, or output_dir. Default: runs.")
    lr_scheduler_type: Literal["onecycle"] | SchedulerType | None = option(
        None, "The schedule: onecycle (default), or any of Trainer's."
    )
    warmup_steps: float | None = option(
        None, "Steps of warm-up, or their share if below 1. Default: 1% under onecycle, else 0.", at_least=0
    )
    optim: Literal["muon"] | OptimizerNames | None = option(
        None, "muon, or any of Trainer's. Default: AdamW, fused unless fast is false."
    )
    weight_decay: float | None = option(None, "AdamW's decay. Default: 0.01; see weight_decay_scope.", at_least=0)
    adam_beta1: float | None = option(None, "A fixed beta1. Default: the cycle, else 0.9.", at_least=0, below=1)
    adam_beta2: float | None = option(None, "Adam's beta2. Default: 0.98.", at_least=0, below=1)
    bf16: bool | None = option(None, "Compute in bfloat16. Default: on GPUs that have it, over float32 weights.")
    torch_compile: bool | None = option(None, "Compile the model. Default: on a GPU, if the run is long enough.")
    use_cpu: bool | None = option(None, "Train on the CPU. Default: when there is no GPU.")
    dataloader_drop_last: bool | None = option(
        None, "Train on whole global batches only. Default: true. Evaluation never drops."
    )
    logging_steps: float = option(10, "Log every so many optimizer steps, or this share of them if below 1.")
    logging_nan_inf_filter: bool = option(False, "Has no effect: a non-finite loss is logged as null.")
    project: str | None = option(None, "The wandb project. Giving it turns wandb on.")
    report_to: list[str] | None = option(None, "Trackers, such as wandb or tensorboard. Default: wandb with a project.")
    eval_strategy: IntervalStrategy | None = option(
        None, "When to evaluate. Default: after each whole epoch and at the end, or every eval_steps if given."
    )
    save_strategy: SaveStrategy | None = option(
        None, "When to checkpoint. Default: at each epoch's end, at the end and every save_minutes, keeping two."
    )
    save_steps: float | None = option(
        None, "Also checkpoint every so many steps; 0 or -1 does not. These obey save_total_limit alone."
    )
    resume_from_checkpoint: bool | str | None = option(
        None, "A checkpoint to continue from, or false. Default: the newest whole one in the run folder."
    )
    do_train: bool | None = option(None, "Train. Default: true, unless do_eval is given alone.")
    do_eval: bool | None = option(None, "Evaluate. Default: when there is evaluation data.")
    fsdp: bool | str | list[str] | None = option(None, "Shard the model with FSDP2; see fsdp_config.")

    def __post_init__(self) -> None:
        if self.use_cpu is None:
            self.use_cpu = accelerate_launch.wants_cpu() or not has_accelerator()
        self._settle_switched_off()
        self._settle_batch()
        if self.deepspeed:
            self.deepspeed = deepspeed_file.complete(self)
        self._settle_recipe()
        self._settle_precision()
        self._settle_events()
        self._default(disable_tqdm=False)
        if (self.log_level, self.log_level_replica) == ("passive", "warning"):
            self.log_level_replica = "passive"  # or the other ranks would print the warnings that the first is spared

        compiling = (self.torch_compile, self.torch_compile_backend, self.torch_compile_mode)
        if not any(compiling) and (asked := accelerate_launch.compiler()):
            compiling = (True, *asked)
        self.compile_wanted: bool | None = True if any(compiling) else compiling[0]
        self.compile_options = {"backend": compiling[1] or "inductor", "mode": compiling[2]}
        # Trainer would compile the head along with the body.
        self.torch_compile, self.torch_compile_backend, self.torch_compile_mode = False, None, None

        launch.prepare(use_cpu=self.use_cpu, deepspeed=bool(self.deepspeed), fsdp=bool(self.fsdp))
        with self._as_trainer_needs_them():
            try:
                super().__post_init__()
            except (ValueError, TypeError, OSError) as error:
                raise UserError(" ".join(str(error).split())) from error
        # accelerate would act on the environment wherever Trainer gives it no value.
        self.mixed_precision = "fp16" if self.fp16 else "bf16" if self.bf16 else "no"
        if accelerate_launch.compiler():
            self.torch_compile_backend = "no"
        self.processes = launch.joined(self.world_size)
        self.idle_gpus = internals.use_one_gpu(self)
        if self.fsdp and self.use_cpu and "LOCAL_RANK" in os.environ:
            internals.allow_fsdp_on_cpu()

    @contextmanager
    def _as_trainer_needs_them(self) -> Iterator[None]:
        """Stand-ins, while Trainer's own checks run, for the values that it would refuse or misread."""
        stand_ins: dict[str, object] = {}
        if self.lr_scheduler_type == OurChoice.ONECYCLE:
            stand_ins["lr_scheduler_type"] = SchedulerType.LINEAR
        if self.optim == OurChoice.MUON:
            stand_ins["optim"] = OptimizerNames.ADAMW_TORCH
        if self.deepspeed:  # Trainer would have DeepSpeed train in the type that is meant for evaluation
            stand_ins |= {"bf16_full_eval": False, "fp16_full_eval": False}
        if not launch.is_launched():  # accelerate would look for a process group
            stand_ins["ddp_backend"] = None
        own = {name: getattr(self, name) for name in stand_ins}
        self.__dict__.update(stand_ins)
        yield
        self.__dict__.update(own)

    def _default(self, **defaults: Any) -> None:
        for name, value in defaults.items():
            if getattr(self, name) is None:
                setattr(self, name, value)

    def _settle_switched_off(self) -> None:
        """Published commands turn things off with -1."""
        self.max_grad_norm: float = max(self.max_grad_norm, 0.0)
        if self.save_steps is not None:
            self.save_steps = max(self.save_steps, 0)
        if self.save_total_limit == -1:
            self.save_total_limit: int | None = None
        # Under the steps strategy, Trainer takes it to mean the last step only.
        if self.eval_steps == -1 and self.eval_strategy != "steps":
            self.eval_steps: float | None = None
        if isinstance(self.report_to, list):
            self.report_to = ["all"] if "all" in self.report_to else [name for name in self.report_to if name != "none"]

    def _settle_batch(self) -> None:
        if self.global_batch_size is None:
            return
        share, left = divmod(self.global_batch_size, launch.world_size())
        self.gradient_accumulation_steps, rest = divmod(share, self.per_device_train_batch_size)
        if left or rest or not share:
            raise UserError(
                f"global_batch_size {self.global_batch_size} is not a multiple of per_device_train_batch_size "
                f"{self.per_device_train_batch_size} × {launch.world_size()} processes. Change one of them."
            )

    def _settle_recipe(self) -> None:
        ours = self.recipe != "trainer"
        self._default(
            lr_scheduler_type=OurChoice.ONECYCLE if ours else SchedulerType.LINEAR,
            weight_decay_scope="all" if ours and self.weight_decay is None else "matrices",
            optim="adamw_torch_fused" if self.fast or not ours else "adamw_torch",
        )
        onecycle = self.lr_scheduler_type == OurChoice.ONECYCLE
        self.warmup_given = self.warmup_steps is not None
        self._default(
            cycle_beta1=onecycle
            and self.adam_beta1 is None
            and ("adamw" in str(self.optim).lower() or self.optim == "muon"),
            warmup_steps=0,
            weight_decay=0.01 if ours else 0.0,
            adam_beta1=0.9,
            adam_beta2=0.98 if ours else 0.999,
            dataloader_drop_last=ours,
        )

    def _settle_precision(self) -> None:
        launched = accelerate_launch.precision()
        fixed = self.deepspeed and launched and not deepspeed_file.leaves_open(self.deepspeed, launched)
        if launched in ("fp16", "bf16") and not (self.bf16 or self.fp16 or fixed):
            setattr(self, launched, True)
        chosen = self.bf16 is not None or self.fp16
        wanted = not chosen and self.recipe != "trainer" and expected_device(bool(self.use_cpu)).bf16
        if wanted and self.deepspeed:
            # DeepSpeed's own bf16 mode would cast the weights.
            deepspeed_file.use_autocast(self.deepspeed)
        self._default(bf16=wanted and not self.deepspeed)

    def _settle_events(self) -> None:
        self._default(do_train=not self.do_eval)
        scheduled = self.eval_strategy not in (None, "no") or (self.eval_strategy is None and bool(self.eval_steps))
        self.eval_asked = bool(scheduled or self.do_eval or self.eval_on_start or self.load_best_model_at_end)
        self.eval_declined = not self.eval_asked and (self.eval_strategy == "no" or self.do_eval is False)
        self.eval_each_epoch = self.eval_strategy is None and not self.eval_steps and not self.eval_declined
        needs_scores = self.load_best_model_at_end or self.save_strategy == "best"
        needs_scores = needs_scores or self.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy")
        if self.eval_each_epoch and needs_scores:
            self.eval_each_epoch, self.eval_asked = False, True
            self.eval_strategy = "steps" if self.save_steps or self.save_strategy == "steps" else "epoch"
            self.eval_steps = (self.save_steps or 500) if self.eval_strategy == "steps" else None
        self._default(eval_strategy="steps" if self.eval_steps else "no", do_eval=False)

        self.own_checkpoints = self.save_strategy != "no" and not self.save_only_model
        self._default(
            save_strategy="steps" if self.save_steps else self.eval_strategy if self.load_best_model_at_end else "no"
        )
        self._default(save_steps=self.eval_steps if self.load_best_model_at_end and self.eval_steps else 500)
        if self.save_strategy == "steps" and (self.save_steps or 0) <= 0:
            if self.load_best_model_at_end:
                raise UserError(
                    "load_best_model_at_end needs checkpoints, and save_steps or eval_steps turns them off. "
                    "Give both a number of steps."
                )
            if self.own_checkpoints:  # which include one at the end, all that Trainer would save
                self.save_strategy = "no"
        if self.save_strategy == "best":
            self._default(metric_for_best_model="loss")
        if str(self.metric_for_best_model).endswith(("perplexity", "bits_per_byte")):
            self._default(greater_is_better=False)
        self._default(report_to=["wandb"] if self.project else [])
        self._default(project=os.environ.get("WANDB_PROJECT", "huggingface"))
        # Trainer's filter hides a NaN and syncs with the GPU; its JIT checkpoint is our stop signal's job.
        self.logging_nan_inf_filter = self.enable_jit_checkpoint = False

    @property
    def hardware(self) -> Device:
        """What `device` can do."""
        return device_at(self.device)

    @property
    def global_batch(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * self.processes

    @property
    def backend(self) -> str:
        if self.deepspeed_plugin is not None:
            return f"ZeRO-{self.deepspeed_plugin.zero_stage or 0}"
        return "FSDP2" if self.fsdp else "DDP"

    @property
    def shards_weights(self) -> bool:
        return self.backend in ("ZeRO-3", "FSDP2")

    @property
    def fsdp_recomputes(self) -> bool:
        """Whether fsdp_config turns on FSDP's own activation checkpointing, which excludes Trainer's."""
        return bool((self.fsdp_plugin_args or {}).get("activation_checkpointing"))

    @property
    def recomputes(self) -> bool:
        return bool(self.activation_checkpointing) or self.fsdp_recomputes

    @property
    def reduces_each_pass(self) -> bool:
        return bool((self.accelerator_config.gradient_accumulation_kwargs or {}).get("sync_each_batch"))

    @property
    def compute_dtype(self) -> torch.dtype | None:
        """The autocast type, or None where the weights' own type is used."""
        if self.deepspeed and (name := deepspeed_file.autocast_dtype(self.deepspeed)):
            return getattr(torch, name)
        if self.fp16_unavailable:
            return None
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.mixed_precision)

    @property
    def fp16_unavailable(self) -> bool:
        """accelerate neither autocasts to float16 nor scales the loss on a CPU."""
        return bool(self.fp16 and not self.hardware.fp16 and not self.deepspeed)

    @property
    def eval_dtype(self) -> torch.dtype | None:
        return torch.bfloat16 if self.bf16_full_eval else torch.float16 if self.fp16_full_eval else self.compute_dtype

    def total_steps(self, steps_per_epoch: int, tokens_per_sample: float) -> int:
        if self.max_tokens:
            limit = math.ceil(self.max_tokens / (self.global_batch * tokens_per_sample))
        else:
            limit = self.max_steps
        by_epochs = math.ceil(self.num_train_epochs * steps_per_epoch)
        return by_epochs if limit <= 0 else min(limit, by_epochs) if self.max_steps_caps_epochs else limit

    def set_passes(self, pass_size: int, recompute: bool = False, shard_gradients: bool = False) -> None:
        """Cut each step into passes of this many samples. The global batch stays as it is."""
        if recompute and not self.fsdp_recomputes:
            self.activation_checkpointing = True
        # With a static graph, DDP fails on a pass whose gradients it does not reduce.
        if shard_gradients or (self.ddp_static_graph and self.backend == "DDP"):
            given = self.accelerator_config.gradient_accumulation_kwargs or {}
            self.accelerator_config.gradient_accumulation_kwargs = {**given, "sync_each_batch": True}
        share = self.per_device_train_batch_size * self.gradient_accumulation_steps
        self.per_device_train_batch_size, self.gradient_accumulation_steps = pass_size, share // pass_size
        if self.deepspeed_plugin is not None:
            self.deepspeed_plugin.deepspeed_config.update(
                train_micro_batch_size_per_gpu=pass_size, gradient_accumulation_steps=share // pass_size
            )

    @contextmanager
    def keeping_every_row(self) -> Iterator[None]:
        """Trainer applies dataloader_drop_last to evaluation too."""
        before, self.dataloader_drop_last = self.dataloader_drop_last, False
        try:
            yield
        finally:
            self.dataloader_drop_last = before

    def __getstate__(self) -> dict[str, Any]:
        # Trainer pickles its arguments into what it uploads.
        return {**self.__dict__, "hub_token": None}

    def __copy__(self) -> "ClmTrainingArguments":
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    @classmethod
    def of(cls, args: TrainingArguments | None) -> "ClmTrainingArguments":
        """Our arguments from Trainer's. A field counts as given where it differs from Trainer's default."""
        if isinstance(args, cls):
            return args
        if args is None:
            return cls()
        given = {
            field.name: value
            for field in dataclasses.fields(TrainingArguments)
            if field.init and (value := getattr(args, field.name)) != field.default and value != []
        }
        return cls(**given)
