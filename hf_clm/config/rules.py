"""Checks that span several settings. They need no model and read no data, so they come first."""

from collections.abc import Callable, Iterator
from typing import Any

from hf_clm.config import accelerate_launch, batch, deepspeed_file, handed_on, launch, sources, values
from hf_clm.config.registry import all_options
from hf_clm.errors import UserError, missing_package, suggestion

_Given = dict[str, Any]
ONECYCLE_KEYS = ("pct_start", "div_factor", "final_div_factor", "base_momentum", "max_momentum")
_DEPENDS_ON = {
    "shuffle_buffer": "streaming",
    "spike_factor": "spike_guard",
    "max_rollbacks": "spike_guard",
    "sample_max_new_tokens": "sample_prompts",
    "activation_checkpointing_kwargs": "activation_checkpointing",
    "liger_kernel_config": "use_liger_kernel",
    "fsdp_config": "fsdp",
    "dataloader_multiprocessing_context": "dataloader_num_workers",
    **dict.fromkeys(("hub_model_id", "hub_private_repo", "hub_revision", "hub_strategy"), "push_to_hub"),
}
_TRACKERS = {
    **{name: name for name in ("wandb", "tensorboard", "mlflow", "comet_ml", "clearml", "codecarbon", "dagshub")},
    **{name: name for name in ("dvclive", "swanlab", "trackio", "neptune")},
    **{"azure_ml": "azureml", "flyte": "flytekit", "kubeflow": "kubeflow"},
}
# The first fragment that an optimizer's name contains gives its module and its package.
_OPTIMIZER_PACKAGES = (
    ("galore", "galore_torch", "galore-torch"),
    ("apollo", "apollo_torch", "apollo-torch"),
    ("adamw_torch_4bit", "torchao", "torchao"),
    ("adamw_torch_8bit", "torchao", "torchao"),
    *((part, "bitsandbytes", "bitsandbytes") for part in ("bit", "bnb", "ademamix")),
    ("lomo", "lomo_optim", "lomo-optim"),
    ("grokadamw", "grokadamw", "grokadamw"),
    ("schedule_free", "schedulefree", "schedulefree"),
    ("stable_adamw", "optimi", "torch-optimi"),
    ("anyprecision", "torchdistx", "torchdistx"),
    ("xla", "torch_xla", "torch_xla"),
    ("npu", "torch_npu", "torch_npu"),
)


def problems(given: _Given, origins: dict[str, str], covered: set[str]) -> list[str]:
    """All that is wrong. Keys in `covered` are supplied another way or already reported, so never missing."""
    found: list[str] = []
    checks: list[Callable[[], Iterator[str]]] = [
        lambda: _deepspeed(given, origins),
        lambda: _model(given, covered),
        lambda: _data(given, covered),
        lambda: _paths(given, "train_file", sources.train_sources),
        lambda: _paths(given, "validation_file", sources.validation_sources),
        lambda: _length(given),
        lambda: _schedule(given),
        lambda: _packages(given),
        lambda: _refused(given),
        lambda: handed_on.problems(given),
        accelerate_launch.problems,
    ]
    for check in checks:
        try:
            found.extend(check())
        except UserError as error:
            found.append(str(error))
    return found


def idle_keys(given: _Given) -> Iterator[str]:
    """Notices for keys that only matter beside another. Saved arguments state every default, so those get none."""
    stated = [key for key, value in given.items() if value not in (all_options()[key].default, {})]
    for key in stated:
        if key in _DEPENDS_ON and given.get(_DEPENDS_ON[key]) in (None, False, "off", []):
            yield f"{key} has no effect without {_DEPENDS_ON[key]}."
        elif key.startswith("trackio_") and not {"trackio", "all"} & set(given.get("report_to", [])):
            yield f"{key} has no effect without report_to trackio."
        elif key == "ddp_backend" and not launch.is_launched() and not launch.is_planning():
            yield "ddp_backend has no effect without a launcher, such as torchrun."
    yield from handed_on.notices(given)


def fit_batch(given: _Given) -> _Given:
    """With `global_batch_size`, choose the micro-batch if the user did not."""
    total, accumulation = given.get("global_batch_size"), given.get("gradient_accumulation_steps")
    if total is None or "per_device_train_batch_size" in given:
        return given
    size = batch.default_micro_batch(total, launch.world_size(), accumulation)
    return {**given, "per_device_train_batch_size": size}


def _model(given: _Given, covered: set[str]) -> Iterator[str]:
    keys = {"model_name_or_path", "config_name", "model_type"}
    if not keys & (given.keys() | covered):
        yield "no model is given. Set model_name_or_path, or model_type or config_name to start from scratch."
    if given.get("train_tokenizer_vocab_size"):
        for key in sorted({"model_name_or_path", "tokenizer_name"} & given.keys()):
            yield f"train_tokenizer_vocab_size trains a tokenizer for a model from scratch. Remove it, or {key}."
    if given.get("from_flax") and "model_name_or_path" not in given.keys() | covered:
        yield "from_flax reads the weights of model_name_or_path, which is not given. Set it, or remove from_flax."
    if "lora_r" in given and "model_name_or_path" not in given.keys() | covered:
        yield "lora_r adapts a trained model, and none is given. Set model_name_or_path, or remove lora_r."
    for key in ("lora_alpha", "lora_dropout", "lora_target_modules"):
        if key in given and "lora_r" not in given.keys() | covered:
            yield f"{key} needs lora_r, which turns LoRA on. Set it, or remove {key}."
    if given.get("dtype") == "float16" and given.get("do_train", not given.get("do_eval")):
        yield "dtype float16 makes AdamW's updates non-finite. Use `fp16: true`, which keeps float32 weights."


def _data(given: _Given, covered: set[str]) -> Iterator[str]:
    present = given.keys() | covered
    trains = given.get("do_train", not given.get("do_eval"))
    if not trains and not given.get("do_eval"):
        yield "do_train is false and do_eval is not set, so there is nothing to do. Set one of them."
    if not {"train_file", "dataset_name"} & present and (trains or "validation_file" not in present):
        yield f"no data is given. Set {'train_file' if trains else 'validation_file'} or dataset_name."
    if {"train_file", "dataset_name"} <= given.keys():
        yield "train_file and dataset_name both name the training data. Keep one of them."
    if "dataset_config_name" in given and "dataset_name" not in present:
        yield "dataset_config_name needs dataset_name. Set it, or remove dataset_config_name."
    if given.get("streaming") and trains:
        if given.get("max_steps", -1) <= 0 and not {"max_tokens", "max_steps"} & (
            covered | given.keys() - {"max_steps"}
        ):
            yield "streaming cannot count an epoch ahead. Set max_steps or max_tokens."
        if given.get("max_steps_caps_epochs"):
            yield "streaming has no epochs to count. Remove num_epochs, and set max_steps alone."
        if given.get("train_sampling_strategy") == "group_by_length":
            yield "streaming cannot group by length. Remove train_sampling_strategy, or streaming."
        if given.get("dataloader_num_workers"):
            yield "streaming reads in threads, not workers. Use preprocessing_num_workers for dataloader_num_workers."


def _paths(given: _Given, key: str, parse: Callable[[Any], list[sources.Source]]) -> Iterator[str]:
    if key in given:
        yield from sources.missing_paths(key, parse(given[key]))


def _length(given: _Given) -> Iterator[str]:
    steps = given.get("max_steps", -1)
    if steps == 0:
        yield "max_steps is 0, so nothing would be trained. Give a positive number, or -1 to count epochs."
    if steps > 0 and "max_tokens" in given:
        yield "max_steps and max_tokens both set the run's length. Keep one of them."
    counts_epochs = given.get("max_steps_caps_epochs") or (steps < 0 and "max_tokens" not in given)
    if (epochs := given.get("num_train_epochs", 1)) <= 0 and counts_epochs:
        yield f"num_train_epochs is {epochs:g}, so nothing would be trained. Give a number above 0."
    if total := given.get("global_batch_size"):
        try:
            batch.accumulation_for(
                total,
                micro_batch=fit_batch(given)["per_device_train_batch_size"],
                processes=launch.world_size(),
                stated=given.get("gradient_accumulation_steps"),
                name="global_batch_size" + (" (DeepSpeed's train_batch_size)" if given.get("deepspeed") else ""),
            )
        except UserError as error:
            yield str(error)


def _schedule(given: _Given) -> Iterator[str]:
    default = "linear" if given.get("recipe") == "trainer" else "onecycle"
    if given.get("lr_scheduler_type", default) != "onecycle":
        if given.get("cycle_beta1"):
            yield "cycle_beta1 belongs to the onecycle schedule. Remove it, or lr_scheduler_type."
        return
    if given.get("cycle_beta1") and "adam_beta1" in given:
        yield "cycle_beta1 moves beta1 and adam_beta1 fixes it. Keep one of them."
    shape = given.get("lr_scheduler_kwargs") or {}
    for key, value in shape.items() if isinstance(shape, dict) else ():
        if key not in ONECYCLE_KEYS:
            yield f"lr_scheduler_kwargs: onecycle takes {', '.join(ONECYCLE_KEYS)}, not {key!r}. Set lr_scheduler_type."
        elif not isinstance(value, int | float) or not 0 < value < (float("inf") if "div" in key else 1):
            yield f"lr_scheduler_kwargs: {key} must be a number {'above 0' if 'div' in key else 'between 0 and 1'}."


def _packages(given: _Given) -> Iterator[str]:
    for tracker in given.get("report_to", ["wandb"] if "project" in given else []):
        if tracker in _TRACKERS:
            yield from missing_package(_TRACKERS[tracker], f"report_to {tracker}")
        elif tracker not in ("none", "all"):
            yield f"report_to: unknown tracker {tracker!r}.{suggestion(tracker, _TRACKERS) or ' Use wandb or none.'}"
    optimizer = given.get("optim", "")
    for fragment, module, package in _OPTIMIZER_PACKAGES:
        if fragment in optimizer:
            yield from missing_package(module, f"optim {optimizer}", f"pip install {package}")
            break
    if given.get("lora_r"):
        yield from missing_package("peft", "lora_r")
    if given.get("fp8"):
        yield from missing_package("torchao", "fp8")
    if given.get("use_liger_kernel"):
        yield from missing_package("liger_kernel", "use_liger_kernel", "pip install liger-kernel")


def _refused(given: _Given) -> Iterator[str]:
    """Trainer's options that would break the global batch or the order of samples."""
    for key, refused, reason in (
        ("auto_find_batch_size", given.get("auto_find_batch_size"), "it changes the global batch, and so the result"),
        ("ignore_data_skip", given.get("ignore_data_skip"), "a resume seeks to its place in the data at no cost"),
        ("dataloader_in_order", given.get("dataloader_in_order") is False, "each step has its fixed samples"),
        ("label_names", given.get("label_names", ["labels"]) != ["labels"], "targets come from labels or input_ids"),
        ("parallelism_config", given.get("parallelism_config"), "only data parallelism is supported"),
    ):
        if refused:
            yield f"{key} is not supported: {reason}. Remove it."
    for one, other in (("bf16", "fp16"), ("bf16_full_eval", "fp16_full_eval")):
        if given.get(one) and given.get(other):
            yield f"{one} and {other} are both true. Keep one of them."
    if given.get("fsdp") and given.get("deepspeed"):
        yield "fsdp and deepspeed are both given. Keep one of them."
    if given.get("optim") == "muon" and (given.get("fsdp") or given.get("deepspeed")):
        yield "optim muon needs whole matrices, which fsdp and deepspeed shard. Keep one of them."
    if given.get("fp8") and given.get("lora_r"):
        yield "fp8 and lora_r both replace the linear layers. Keep one of them."
    if given.get("fast") is False and given.get("merge_micro_batches", "auto") not in ("auto", 1):
        yield "merge_micro_batches is part of the tuned path, which fast: false turns off. Keep one of them."
    if given.get("save_only_model") and given.get("spike_guard") == "rollback":
        yield "spike_guard rollback needs whole checkpoints. Remove save_only_model."
    sharded = given.get("fsdp") or given.get("deepspeed")
    if sharded and given.get("save_only_model") and given.get("load_best_model_at_end"):
        yield "load_best_model_at_end needs whole checkpoints under fsdp and deepspeed. Remove save_only_model."


def _deepspeed(given: _Given, origins: dict[str, str]) -> Iterator[str]:
    """Also adopts the values that the file states and the user did not."""
    if not given.get("deepspeed"):
        return
    yield from missing_package("deepspeed", "--deepspeed", deepspeed_file.INSTALL)
    if given.get("spike_guard") == "skip":
        yield "spike_guard skip cannot work under DeepSpeed, which steps before the gradient can be seen. Use rollback."
    source = given["deepspeed"]
    for stated in deepspeed_file.stated_values(deepspeed_file.load(source)):
        try:
            typed_value = values.convert(all_options()[stated.name], stated.value)
        except ValueError as error:
            yield f"deepspeed: {stated.key} {error}"
            continue
        if stated.name not in given:
            origins[stated.name] = f"deepspeed {stated.key}"
        try:
            deepspeed_file.adopt(stated._replace(value=typed_value), given, source)
        except UserError as error:
            yield str(error)
