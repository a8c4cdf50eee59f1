"""What follows from each kind of device, where no whole run is needed to show it."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

import hf_clm
from benchmarks.workloads import WORKLOADS
from hf_clm.checkpoints import snapshot
from hf_clm.data.sampling.workload import Workload
from hf_clm.model.skeleton import empty_model
from hf_clm.speed.tuning import expected_tuning
from hf_clm.system import device
from tests import support

CPU = torch.device("cpu")
H100 = dataclasses.replace(device.nvidia(CPU, "NVIDIA H100 80GB HBM3", (9, 0)), memory=79 * 2**30, triton=True)


def test_no_other_file_asks_which_device_it_is():
    package = Path(hf_clm.__file__).parent
    asks = re.compile(
        r"(device|place)\.type\b|\.is_(cuda|mps)\b|torch\.(cuda|mps|accelerator)\b|\.kind (==|!=|in) .*(cpu|cuda|mps)"
    )
    assert [path.name for path in package.rglob("*.py") if asks.search(path.read_text())] == ["device.py"]


@pytest.mark.parametrize(
    ("name", "capability", "bf16", "fp8", "peak"),
    [
        ("Tesla T4", (7, 5), False, False, 65e12),
        ("NVIDIA A100-SXM4-80GB", (8, 0), True, False, 312e12),
        ("NVIDIA L40S", (8, 9), True, True, 362e12),
        ("NVIDIA H100 PCIe", (9, 0), True, True, 756e12),
        ("NVIDIA T400", (7, 5), False, False, None),
    ],
)
def test_what_an_nvidia_gpu_can_do(name, capability, bf16, fp8, peak):
    gpu = device.nvidia(CPU, name, capability)
    assert (gpu.bf16, gpu.fp8, gpu.peak_flops) == (bf16, fp8, peak)
    if not bf16:
        assert not gpu.flex_attention


def test_an_apple_gpus_optimizer_and_memory_error():
    assert not device.apple(CPU, "2.11.0").fused_adam_scales
    assert not device.apple(CPU, "2.12.1").fused_adam_scales
    assert device.apple(CPU, "2.13.0+cpu").fused_adam_scales
    message = "MPS backend out of memory (MPS allocated: 17.00 GB, other allocations"
    assert device.is_out_of_memory(RuntimeError(message))
    assert not device.is_out_of_memory(RuntimeError("size mismatch"))


def test_an_apple_gpus_random_state_is_saved_and_restored(settings, monkeypatch):
    state = torch.arange(44, dtype=torch.uint8)
    restored = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda: state)
    monkeypatch.setattr(torch.mps, "set_rng_state", restored.append)
    apple = device.apple(torch.device("mps"), "2.13.0")
    # These are bound methods, so the CPU's Device calls the Apple GPU's.
    monkeypatch.setattr(device.Device, "random_state", apple.random_state)
    monkeypatch.setattr(device.Device, "restore_random_state", apple.restore_random_state)
    hf_clm.train(settings, max_steps=2)
    hf_clm.train(settings, max_steps=3)
    assert len(restored) == 1 and torch.equal(restored[0], state)
    assert snapshot.random_state(apple, distributed=False).keys() == {"python", "numpy", "cpu", "mps"}


def plan_on_an_h100(monkeypatch, name, steps, processes=1, **given):
    monkeypatch.setattr(device, "describe", lambda place: H100)
    benchmark = WORKLOADS[name]
    model = empty_model(AutoConfig.for_model(benchmark.model_type, **benchmark.config), torch.float32)
    workload = Workload(length=benchmark.block, typical_length=benchmark.block, steps=steps)
    with hf_clm.config.launch.planning_for(processes):
        args = hf_clm.ClmTrainingArguments(
            "out",
            use_cpu=True,
            per_device_train_batch_size=benchmark.batch,
            gradient_accumulation_steps=benchmark.accumulation,
            merge_micro_batches=benchmark.merged // benchmark.batch,
            **given,
        )
        setup = support.setup_for(model, args, workload, device=H100)
    return [label for label in expected_tuning(setup).labels if "compiled" in label or "graphs" in label]


@pytest.mark.parametrize(
    ("name", "steps", "processes", "plan"),
    [
        ("gptj", 8000, 1, ["compiled whole", "CUDA graphs"]),
        ("gptj", 8000, 8, ["compiled whole", "CUDA graphs"]),
        ("gptj", 500, 1, []),
        ("gpt2", 20, 1, []),
        ("gpt2", 5000, 8, ["compiled whole"]),
        ("llama1b", 1000, 1, ["compiled whole"]),
        ("llama1b", 1000, 8, ["compiled per block"]),
    ],
)
def test_what_is_compiled(name, steps, processes, plan, monkeypatch):
    assert plan_on_an_h100(monkeypatch, name, steps=steps, processes=processes) == plan


def test_a_mode_that_asks_for_graphs_gets_them_only_where_they_are_safe(monkeypatch, capsys):
    hf_clm.system.console.forget_notes()
    given = {"torch_compile_mode": "reduce-overhead"}
    assert plan_on_an_h100(monkeypatch, "gpt2", steps=20, **given) == ["compiled whole", "CUDA graphs"]
    assert plan_on_an_h100(monkeypatch, "gpt2", steps=20, **given, activation_checkpointing=True) == [
        "compiled per block"
    ]
    assert "CUDA graphs is off: the body is compiled per block" in capsys.readouterr().out


def test_neftune_reaches_a_compiled_model(settings):
    settings |= {"packing": True, "block_size": 16, "max_steps": 2, "neftune_noise_alpha": 5.0}
    hf_clm.train(settings, output_dir="eager")
    hf_clm.train(settings, torch_compile_backend="eager")
    assert support.distance("out", "eager") < 1e-5
