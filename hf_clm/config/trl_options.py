"""The keys of `trl sft` that stand for other options of ours, or for none. trl_meanings.py translates them."""

from dataclasses import dataclass
from typing import Literal

from hf_clm.config.option import option


@dataclass
class TrlArguments:
    use_peft: bool | None = option(None, "Train LoRA adapters, of rank 16 unless lora_r says otherwise.")
    lora_task_type: str = option("CAUSAL_LM", "Only CAUSAL_LM is supported.")
    bnb_4bit_quant_storage: str | None = option(None, "Has no effect: 4-bit weights are stored as bytes.")
    model_init_kwargs: dict | None = option(
        None, "Stands for dtype, attn_implementation, model_revision and the like, and else for config_overrides."
    )
    dataset_config: str | None = option(None, "Stands for dataset_config_name.")
    dataset_streaming: bool = option(False, "Stands for streaming.")
    dataset_text_field: str = option("text", "Any other name than text stands for text_column.")
    dataset_num_proc: int | None = option(None, "Stands for preprocessing_num_workers.", at_least=1)
    dataset_kwargs: dict | None = option(None, "With skip_prepare_dataset, rows are neither truncated nor packed.")
    packing_strategy: Literal["bfd", "bfd_split", "wrapped"] = option(
        "bfd", "With packing: whole rows, truncated (bfd) or split (bfd_split) if too long, or joined ones (wrapped)."
    )
    eval_packing: bool | None = option(None, "Pack the evaluation data. Default: as the training data.")
    truncation_mode: Literal["keep_start", "keep_end"] = option("keep_start", "Only keep_start is supported.")
    shuffle_dataset: bool = option(False, "Shuffle the samples, also where train_sampling_strategy is sequential.")
    loss_type: Literal["nll", "chunked_nll", "dft"] = option("nll", "nll and chunked_nll are ours. dft is refused.")
    padding_free: bool = option(False, "Has no effect: the tuned path lays rows end to end where that is faster.")
    pad_to_multiple_of: Literal["auto"] | int | None = option(
        "auto", "Has no effect: the tuned path picks the padding.", at_least=1
    )
    activation_offloading: bool = option(False, "Has no effect; see activation_checkpointing_kwargs.")
    ignore_bias_buffers: bool = option(False, "Has no effect, as in trl sft.")
    env: dict | None = option(
        None, "Variables that must be set already, since settings never set any. WANDB_PROJECT stands for project."
    )


# These are TRL's too, but no other option of ours does their work. So they are model and data options.
WITH_A_MEANING_OF_THEIR_OWN = (
    "max_length",
    "datasets",
    "test_split_size",
    "chat_template_path",
    "pad_token",
    "lora_target_parameters",
    "router_aux_loss_coef",
)
ONLY_IN_TRL = (*WITH_A_MEANING_OF_THEIR_OWN, *TrlArguments.__annotations__)

# Each of these keys decides the same thing as one of ours.
COUNTERPARTS = {
    "max_length": "block_size",
    "chat_template_path": "chat_template",
    "dataset_config": "dataset_config_name",
    "dataset_streaming": "streaming",
    "dataset_text_field": "text_column",
    "dataset_num_proc": "preprocessing_num_workers",
}

# TRL's defaults, where ours differ.
LEARNING_RATE = 2e-5
MAX_LENGTH = 1024
LORA_RANK = 16
LORA_ALPHA = 32
LORA_DROPOUT = 0.05

_START_PROCESSES = "Start the processes with `torchrun --nproc_per_node N -m hf_clm.run`"
_THROUGH_ACCELERATE = "Give it to `accelerate launch`, ahead of `-m hf_clm.run`"
_THROUGH_TORCHRUN = "Give it to `torchrun`, ahead of `-m hf_clm.run`"
# `trl sft` starts a launcher, and hands it the keys that it does not know. These are the usual ones, with what to do.
LAUNCHER_KEYS = {
    "nproc_per_node": _START_PROCESSES,
    "num_processes": _START_PROCESSES,
    "accelerate_config": "Use `accelerate launch --config_file FILE -m hf_clm.run`, or set deepspeed or fsdp",
    "mixed_precision": "Set bf16 or fp16",
    **dict.fromkeys(("nnodes", "node_rank", "master_addr", "master_port", "standalone"), _THROUGH_TORCHRUN),
    **dict.fromkeys(("rdzv_backend", "rdzv_endpoint", "rdzv_id"), _THROUGH_TORCHRUN),
    **dict.fromkeys(("config_file", "multi_gpu", "gpu_ids", "num_machines", "machine_rank"), _THROUGH_ACCELERATE),
    **dict.fromkeys(("main_process_ip", "main_process_port"), _THROUGH_ACCELERATE),
}
