"""All that differs from a stock Trainer. The loop is Trainer's own, and saving is in lifecycle.py."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PrinterCallback, ProgressCallback, TrainingArguments
from transformers.integrations import WandbCallback

from hf_clm import schedule
from hf_clm.callbacks.standard import standard_callbacks
from hf_clm.checkpoints.saver import Saver
from hf_clm.checkpoints.state import RunFacts
from hf_clm.config.training import ClmTrainingArguments, OurChoice
from hf_clm.data.collator import ClmCollator
from hf_clm.data.sampling.loader import FILLER, StepLoader
from hf_clm.data.sampling.workload import survey
from hf_clm.errors import UserError
from hf_clm.evaluation import metrics
from hf_clm.evaluation.evaluator import Evaluator
from hf_clm.evaluation.loss_meter import LossMeter
from hf_clm.lifecycle import Lifecycle
from hf_clm.model.anatomy import flops_per_token
from hf_clm.model.fsdp_preparation import prepare_for_fsdp
from hf_clm.model.origin import ModelOrigin, remember_origin
from hf_clm.optim.muon import MuonWithAdamW
from hf_clm.optim.stand_in import class_and_options
from hf_clm.speed import noise
from hf_clm.speed.parts import clipping
from hf_clm.speed.precision import reduce_in_float32
from hf_clm.speed.tuning import tune
from hf_clm.system.internals import TrainerInternals


class ClmTrainer(TrainerInternals, Lifecycle):
    """Takes Trainer's arguments, with data sets whose rows hold `input_ids`."""

    args: ClmTrainingArguments

    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        callbacks: list[Any] | None = None,
        facts: RunFacts | None = None,
        **options: Any,
    ) -> None:
        if unsupported := [name for name in ("compute_loss_func", "model_init") if options.get(name)]:
            raise UserError(
                f"ClmTrainer does not take {unsupported[0]}. Use our callbacks on a stock Trainer for that."
            )
        args, self.facts = ClmTrainingArguments.of(args), facts or RunFacts()
        shown = next(iter(eval_dataset.values())) if isinstance(eval_dataset, Mapping) else eval_dataset
        self.work = survey(shown if train_dataset is None else train_dataset, args, trains=train_dataset is not None)
        self.export_dtype = next(model.parameters()).dtype if args.deepspeed else None  # it may cast the model
        self.origin = self.facts.origin or ModelOrigin.of(model)
        self.facts = dataclasses.replace(self.facts, origin=self.origin)
        remember_origin(model, self.origin)
        if args.backend == "FSDP2":
            prepare_for_fsdp(model)
        self.tuning = tune(model, args, self.work, self.facts.passes)
        passes = self.tuning.passes
        args.set_passes(passes.size, passes.recompute, passes.shard_gradients)
        if args.ddp_find_unused_parameters is None and self.tuning.uses_every_weight:
            args.ddp_find_unused_parameters = False
        self.saver = Saver(self.facts.identity)
        evaluates = eval_dataset is not None and not args.eval_declined
        callbacks = standard_callbacks(
            args, self.facts, self.work, self.tuning, self.saver, self.export_dtype, evaluates, callbacks or []
        )
        collator = data_collator or ClmCollator()
        super().__init__(
            model, args, collator, train_dataset, eval_dataset, processing_class, callbacks=callbacks, **options
        )
        for stock in (ProgressCallback, PrinterCallback, WandbCallback):
            self.remove_callback(stock)
        reduce_in_float32(self.accelerator)
        self.loss_is_scaled_for_ga = True
        self.meter, self.rate = LossMeter({}, args.hardware), args.learning_rate
        self.flops_per_token = flops_per_token(model, self.work.length)
        modules = metrics.load_modules(args.eval_metrics or []) if evaluates else {}
        self.evaluator = Evaluator(
            self.tuning.objective,
            collator,
            args.per_device_eval_batch_size,
            args.hardware,
            args.eval_dtype,
            processing_class,
            modules,
            args.disable_tqdm,
        )

    # The recipe

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        if self.args.weight_decay_scope == "all":
            return [name for name, _ in model.named_parameters()]
        return super().get_decay_parameter_names(model)

    get_optimizer_cls_and_kwargs = staticmethod(class_and_options)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        args, model = self.args, model or self.model
        if self.optimizer is None and args.optim == OurChoice.MUON:
            adamw = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
            decayed = self.get_decay_parameter_names(model)
            self.optimizer = MuonWithAdamW(model, decayed, args.weight_decay or 0, args.learning_rate, **adamw)
        return super().create_optimizer(model)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None and self.args.lr_scheduler_type == OurChoice.ONECYCLE:
            innermost = clipping.innermost(optimizer or self.optimizer)
            self.own_scheduler(schedule.onecycle(self.args, innermost, num_training_steps))
        return super().create_scheduler(num_training_steps, optimizer)

    def clip_in_step(self) -> Tensor | None:
        optimizer = clipping.innermost(self.optimizer)
        if self.tuning.clips_in_step and clipping.is_fused_adam(optimizer):
            return clipping.clip_in_step(optimizer, self.args.max_grad_norm)
        return None

    # The order of samples

    def get_train_dataloader(self) -> StepLoader:
        args = self.args
        options = {"num_workers": args.dataloader_num_workers}
        if args.dataloader_num_workers:
            options["prefetch_factor"] = args.dataloader_prefetch_factor
            options["multiprocessing_context"] = args.dataloader_multiprocessing_context
        # An auxiliary loss and NEFTune's noise both depend on which samples share a micro-batch.
        by_length = args.fast and not self.tuning.objective.auxiliary and not args.neftune_noise_alpha
        by_length |= args.train_sampling_strategy == "batch_rebalance"
        return StepLoader(
            self.work.all_rows_of(self.train_dataset),
            self.work.order,
            self.data_collator,
            args.per_device_train_batch_size,
            args.gradient_accumulation_steps,
            args.process_index,
            args.world_size,
            self.work.steps,
            by_length,
            self.facts.passed_over,
            options,
        )

    def get_resumed_dataloader(self, dataloader: StepLoader, num_batches: int) -> StepLoader:
        return dataclasses.replace(dataloader, done=num_batches // dataloader.passes)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: StepLoader) -> tuple[int, ...]:
        steps, per_epoch = self.work.steps, -(-len(dataloader) // dataloader.passes)
        # Trainer would take one step more from a checkpoint at the last one.
        epochs = 0 if self.resumed_at >= steps or self.facts.ended_early else -(-steps // per_epoch)
        batch = dataloader.global_batch
        return epochs, per_epoch, per_epoch * batch, steps * batch, batch, len(dataloader), steps

    # The loss: a sum over tokens, divided once by the step's count

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, int]:
        schedule.align(self.lr_scheduler, self.state.global_step)
        optimizer = clipping.innermost(self.optimizer)
        schedule.reach_each_layer(optimizer)
        self.rate = float(optimizer.param_groups[0]["lr"])
        batches = list(itertools.islice(epoch_iterator, num_batches))
        passes = [self.tuning.objective.arrange(batch) for batch in batches]
        own = sum(batch.predicted for batch in passes)
        with_data = [batch for batch in passes if batch.predicted or batch.tokens > len(FILLER["input_ids"])]
        predicted = self.meter.count(sum(batch.tokens for batch in with_data), own)
        if self.args.include_num_input_tokens_seen != "no":
            self.state.num_input_tokens_seen = self.meter.memory["tokens"]
        count = predicted if self.args.average_tokens_across_devices else own * self.args.world_size
        lengths = [batch["input_ids"].shape[1] for batch in batches]
        return [{"pass": batch, "length": length} for batch, length in zip(passes, lengths, strict=True)], count

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        with self.tuning.objective.active("pass" in inputs and inputs["pass"].maskless):
            return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if "pass" not in inputs:  # predict(), or a direct call
            output = model(**inputs)
            return (output["loss"], output) if return_outputs else output["loss"]
        if self.neftune_noise_alpha:
            noise.scale_for_pass(self.model, self.neftune_noise_alpha, inputs["pass"], inputs["length"])
        loss = self.tuning.objective.loss(model, inputs["pass"])
        self.meter.add(loss)
        return loss * (self.args.world_size / max(1, num_items_in_batch))  # backends average over the ranks

    def floating_point_ops(self, inputs: dict[str, Any]) -> float:
        return self.flops_per_token * inputs["pass"].tokens

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(loss=self.meter.take_mean(), learning_rate=self.rate)
        super().log(logs, start_time)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        dataset = self.eval_dataset if dataset is None else dataset
        if dataset is None:
            raise UserError("there is nothing to evaluate on. Pass an eval_dataset.")
        if use_averaged_weights := getattr(self.optimizer, "eval", None):  # of a schedule-free optimizer
            use_averaged_weights()
        results = self.evaluator(self.work.all_rows_of(dataset), metric_key_prefix)
        if self.compute_metrics is not None and not isinstance(dataset, Mapping):
            theirs = self.predict(dataset, ignore_keys, metric_key_prefix).metrics
            results = {**theirs, **results}
        self.log(results)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, results)
        return results

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        with self.args.keeping_every_row():
            return super().get_test_dataloader(test_dataset)
