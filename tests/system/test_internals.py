"""Fails when something private that hf_clm/internals.py relies on has moved."""

import inspect
import re
from pathlib import Path

import pytest
import torch
from transformers import Trainer, TrainingArguments

import hf_clm
from hf_clm.system import internals
from tests import support


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("_save_checkpoint", ["model", "trial"]), ("_clip_grad_norm", ["model"]),
        ("_get_grad_norm", ["model", "grad_norm"]),
        ("_load_rng_state", ["checkpoint"]),
        ("_track_num_input_tokens", ["inputs"]), ("_save_optimizer_and_scheduler", ["output_dir"]),
        ("_finalize_training", ["trial", "num_train_samples", "start_time"]),
        ("_prepare_for_training", ["max_steps", "train_dataloader", "resume_from_checkpoint"]),
    ],
)  # fmt: skip
def test_trainers_private_steps(name, parameters):
    assert list(inspect.signature(getattr(Trainer, name)).parameters)[1:] == parameters
    assert f"self.{name}(" in inspect.getsource(Trainer)


def test_private_attributes():
    from accelerate import PartialState
    from transformers.integrations import deepspeed

    args, model = TrainingArguments("out", use_cpu=True), support.tiny_model("llama")
    assert args._n_gpu == args.n_gpu and "distributed_type" in PartialState._shared_state
    assert Trainer(model, args)._created_lr_scheduler is False
    assert "_hf_deepspeed_config_weak_ref" in inspect.getsource(deepspeed.is_deepspeed_zero3_enabled)
    assert "self.should_save_on_this_rank(" in inspect.getsource(model.save_pretrained)
    assert "_commit_hash" in inspect.getsource(type(model.config).__mro__[1])
    with internals.attention_set_to(model.config, "eager"), internals.loss_function_set_to(model, print):
        assert internals.attention_of(model.config) == "eager" and model.loss_function is print
    assert internals.attention_of(model.config) == "sdpa" and model.loss_function is not print
    with internals.fake_tensors():
        assert torch.empty(2**50).numel() == 2**50


def test_what_a_bare_copy_leaves_behind():
    from accelerate import Accelerator, hooks
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = support.tiny_model("llama")
    names = list(model.state_dict())
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    assert [internals.stored_name(name) for name, _ in model.named_parameters()] == names
    model.set_use_kernels(True)
    model(torch.tensor([[1, 2]]), output_hidden_states=True)
    model.compile(backend="eager")
    hooks.add_hook_to_module(model, hooks.ModelHook())
    left = {key for module in model.modules() for key in vars(module)}
    assert set(internals._WRAPPING) - left == {"_original_forward"}
    assert "_original_forward" in inspect.getsource(Accelerator.prepare_model)

    bare = internals.bare_copy(model)
    assert [name for name, _ in bare.named_parameters()] == names and bare.lm_head.weight is model.lm_head.weight
    assert bare.config is bare.model.config is not model.config
    assert len(bare(torch.tensor([[1, 2]]), output_hidden_states=True).hidden_states) == 3


def test_what_saving_consults():
    model = support.tiny_model("mixtral", tie_word_embeddings=True)
    model.generation_config.temperature = 0.6
    with pytest.raises(ValueError, match="temperature"):
        model.save_pretrained("saved")
    internals.accept_as_published(model.generation_config)
    model.save_pretrained("saved")
    assert internals.as_in_the_files(model, model.state_dict()).keys() == support.weights("saved").keys()
    assert "_hf_peft_config_loaded" in inspect.getsource(model.save_pretrained)


def test_the_compilers():
    from torch._inductor import cudagraph_utils
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    options = internals.compile_backend("inductor", "max-autotune-no-cudagraphs", False, cuda_graphs=True).config
    assert options["fallback_random"] and options["triton.cudagraphs"] and options["max_autotune"]
    before = internals.cuda_graphs_skipped()
    cudagraph_utils.log_cudagraph_skip_and_bump_counter("a reason")
    assert internals.cuda_graphs_skipped() == before + 1
    with internals.tracing_settings():  # which raises for a setting that is gone
        assert not torch._dynamo.config.optimize_ddp
    layer = torch.nn.Linear(1, 1)
    assert internals.is_checkpoint_wrapper(checkpoint_wrapper(layer)) and not internals.is_checkpoint_wrapper(layer)


def test_the_kernels_packages_routing():
    from kernels._internals.layer.layer import _ACTIVE_KERNEL_FUNCS as routing

    with internals.kernel_routing_restored():
        routing.global_var = {}
    assert routing.global_var is None


@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("utils/tensor_fragment.py", ["_hp_mapping", "_z3_optimizer", "ds_id"]),
        ("runtime/zero/stage_1_and_2.py", ["self.check_grad_overflow"]),
        ("runtime/zero/partition_parameters.py", ["ds_numel", "ds_shape"]),
        ("comm/torch.py", ["__compatible_ops__"]),
        ("ops/op_builder/cpu/comm.py", ["deepspeed_shm_comm"]),
    ],
)
def test_deepspeeds(file, names):
    import importlib.util

    source = Path(importlib.util.find_spec("deepspeed").origin).parent.joinpath(file).read_text()
    assert [name for name in names if name not in source] == []


def test_nothing_private_is_used_elsewhere():
    package = Path(hf_clm.__file__).parent
    sources = {path: path.read_text() for path in package.rglob("*.py")}
    ours = set(
        re.findall(
            r"(?:def |self\.)(_\w+)(?=\(self|\(\w|\(\n|:| =|,)",
            "".join(text for path, text in sources.items() if path.name != "internals.py"),
        )
    )
    for path, text in sources.items():
        if path.name != "internals.py":
            assert set(re.findall(r"(?<!self)[\w)]\.(_[a-z]\w*)", text)) - ours - {"_exit", "_pytree"} == set(), path
