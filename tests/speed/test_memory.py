"""The memory that is estimated for adapters, frozen parts and quantized weights, against what they really take."""

import gc
import itertools

import pytest
import torch

from hf_clm.commands import check
from hf_clm.config.settings import from_python
from hf_clm.job.preparing import prepare_job
from hf_clm.model import quantization
from hf_clm.speed import memory
from hf_clm.speed.quantized_weight import QuantizedWeight
from hf_clm.speed.tuning import expected_tuning
from tests import support

ROWS = 8
LENGTH = 64
LORA = {"lora_r": 4}
CASES = {
    "nested 4-bit LoRA": {**LORA, "load_in_4bit": True, "use_bnb_nested_quant": True},
    "4-bit, a saved layer": {**LORA, "load_in_4bit": True, "lora_modules_to_save": ["down_proj"]},
    "8-bit DoRA": {**LORA, "load_in_8bit": True, "use_dora": True},
    "DoRA with dropout": {**LORA, "use_dora": True, "lora_dropout": 0.1},
    "LoRA on bfloat16": {**LORA, "dtype": "bfloat16"},
    "a frozen first block": {"freeze": ["embed_tokens", "layers.0"]},
}


def held_bytes(model):
    layers = quantization.quantized_layers(model)
    quantized = {f"{name}.weight" for name in layers}
    tensors = [parameter for name, parameter in model.named_parameters() if name not in quantized]
    for layer in layers.values():
        tensors += QuantizedWeight.of(layer).tensors[:3]  # The others are the same few numbers for every layer.
    return sum(tensor.nbytes for tensor in tensors)


def peak_of_a_pass(objective):
    batch = objective.arrange({"input_ids": torch.zeros(ROWS, LENGTH, dtype=torch.long)})
    with objective.active(maskless=True):
        objective.loss(objective.model.train(), batch).backward()
        gc.collect()  # Otherwise older tensors are freed within the profile.
        with torch.profiler.profile(profile_memory=True) as profiler:
            objective.loss(objective.model, batch).backward()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("case", CASES)
def test_the_estimate_without_weights_is_what_the_loaded_model_takes(case):
    support.tiny_model("llama", hidden_size=64, intermediate_size=192).save_pretrained("base")
    settings = {
        "model_name_or_path": "base",
        "train_file": support.write_jsonl("rows.jsonl", support.id_rows(2 * ROWS, shortest=LENGTH, longest=LENGTH)),
        "per_device_train_batch_size": ROWS,
        "gradient_accumulation_steps": 2,
        "validation_split_percentage": 0,
        "use_cpu": True,
        **CASES[case],
    }
    job = prepare_job(from_python(settings, {}, ()))
    planned = check._setup(job, device_gib=None)
    model = job.model.load(job.backend, seed=0).model
    loaded = support.setup_for(model, job.args, job.workload)
    peak = peak_of_a_pass(expected_tuning(loaded).objective)
    gradient_bytes = sum(parameter.grad.nbytes for parameter in model.parameters() if parameter.requires_grad)

    for setup in (planned, loaded):
        objective = expected_tuning(setup).objective
        state = memory.state_memory(setup)
        assert state.weights == pytest.approx(held_bytes(model), rel=0.002)
        assert state.gradients == pytest.approx(gradient_bytes) and state.optimizer == pytest.approx(2 * gradient_bytes)
        traced = memory._traced_activation_memory(objective, setup, ROWS, recompute=False)
        assert traced == pytest.approx(peak, rel=0.15)
        assert memory.rough_activation_memory(objective, setup, ROWS, recompute=False) > peak
