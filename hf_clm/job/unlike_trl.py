"""The plan's row on how a run differs from the one that `trl sft` would make of the same settings."""

from collections.abc import Iterator

import torch
from transformers.trainer_utils import SaveStrategy

from hf_clm.config import trl_options
from hf_clm.config.arguments import NO_LENGTH_LIMIT
from hf_clm.config.trl_meanings import Translation
from hf_clm.job.job import Job
from hf_clm.system.types import JsonObject

_LABEL = "Unlike TRL"


def rows(job: Job) -> Iterator[tuple[str, str]]:
    """For a job that trains."""
    if job.args.recipe == "trl":
        if remaining := [*_cut_by_the_context(job), *_kept_under_the_recipe(job)]:
            yield _LABEL, "\n".join(remaining)
    elif job.settings.written_for_trl:
        given = job.settings.given
        in_trl = given | Translation(given | {"recipe": "trl"}, covered=set(job.objects.replaced_keys())).implied
        removable = [*_optimizing(job), *_adapters(job), *_samples(job, in_trl), *_around_training(job, in_trl)]
        if removable:
            yield _LABEL, "\n".join([*removable, "recipe: trl removes these differences"])


def _cut_by_the_context(job: Job) -> Iterator[str]:
    data = job.settings.data
    longest = max(source["block_size"] for source in job.data.ledger["train"]["sources"])
    if not data.block_size and data.max_length and longest < data.max_length < NO_LENGTH_LIMIT:
        yield f"samples end at the model's context of {longest:,}, not at max_length {data.max_length:,}"


def _kept_under_the_recipe(job: Job) -> Iterator[str]:
    if "activation_checkpointing" not in job.settings.given:
        yield "activation_checkpointing is off: the same result, faster and in more memory"
    if job.model.options.quantizes and job.recipe.compute_dtype == torch.bfloat16:
        yield "the adapters stay in float32, where TRL rounds them to bfloat16"


def _optimizing(job: Job) -> Iterator[str]:
    args = job.args
    if "learning_rate" not in job.settings.given:
        yield f"learning_rate {args.learning_rate:g}, not {trl_options.LEARNING_RATE:g}"
    if defaults := [words for words in job.recipe.unlike_trainer if not words.startswith("bf16")]:
        yield f"{', '.join(defaults)}, not Trainer's defaults"
    is_left_open = args.as_given("bf16") is None and not args.fp16
    if is_left_open and job.recipe.compute_dtype is None and (args.use_cpu or job.recipe.device.bf16):
        yield "no bfloat16 autocast"


def _adapters(job: Job) -> Iterator[str]:
    options, given = job.model.options, job.settings.given
    if not options.lora_r:
        return
    if not given.get("use_peft"):
        yield "lora_r trains adapters, where TRL needs use_peft"
        return
    if "lora_alpha" not in given and 2 * options.lora_r != trl_options.LORA_ALPHA:
        yield f"lora_alpha {2 * options.lora_r}, not {trl_options.LORA_ALPHA}"
    if "lora_dropout" not in given:
        yield f"lora_dropout {options.lora_dropout:g}, not {trl_options.LORA_DROPOUT:g}"
    if "lora_target_modules" not in given:
        yield "adapters on all linear layers, not only on those that peft picks"


def _samples(job: Job, in_trl: JsonObject) -> Iterator[str]:
    """`in_trl` has the values that the recipe would make of the given ones."""
    given, data = job.settings.given, job.settings.data
    sources = job.data.ledger["train"]["sources"]

    if data.packing is None and any(source["packed"] for source in sources):
        yield "text rows are packed, where TRL needs packing"
    elif data.packing is True and in_trl["packing"] == "whole":
        yield "packing joins rows and cuts them anywhere, where TRL keeps them whole and apart"
    longest = max(source["block_size"] for source in sources)
    if "max_length" not in given and "block_size" not in given and longest > trl_options.MAX_LENGTH:
        yield f"samples have up to {longest:,} tokens, not {trl_options.MAX_LENGTH:,}"
    may_have_long_rows = [source for source in sources if data.streaming or source.get("rows_cut")]
    splits = any(source.get("too_long") == "split" for source in may_have_long_rows)
    if splits and in_trl.get("too_long") == "truncate":
        yield "long rows are split, not truncated"

    if job.data.trains_on_chats:
        yield "a chat gets an end-of-text token if its template gives none"
        if any(source.get("trained_on") for source in sources):
            yield "the separator after an answer is no target"
    if job.recipe.sampling_strategy == "random":
        if in_trl.get("train_sampling_strategy") == "sequential":
            yield "the stream is shuffled, where TRL needs shuffle_dataset"
        elif not data.streaming:
            yield "the same seed gives another order"
    if _has_an_unused_router_loss(job):
        yield "no load-balancing loss for the experts"


def _has_an_unused_router_loss(job: Job) -> bool:
    config = job.model.config.get_text_config()
    is_off = getattr(config, "output_router_logits", None) is False
    return is_off and bool(getattr(config, "router_aux_loss_coef", 0))


def _around_training(job: Job, in_trl: JsonObject) -> Iterator[str]:
    args, given = job.args, job.settings.given
    if job.data.evaluation and in_trl.get("eval_strategy") == "no" and not args.eval_on_start:
        yield "the run is evaluated, where TRL needs eval_strategy"
    elif job.data.evaluation and in_trl.get("dataset_test_split") != given.get("dataset_test_split"):
        yield "a validation split is evaluated in preference to test"
    if args.as_given("save_strategy") is None and args.save_strategy == SaveStrategy.NO:
        yield f"no checkpoint every {args.save_steps:g} steps"
    if "project" in given and "report_to" not in given:
        yield "project turns wandb on"
    if not args.keeps_trainers_defaults and ("run_name" in given or "output_dir" not in given):
        yield f"the run folder is not {given.get('output_dir', 'trainer_output')}"
