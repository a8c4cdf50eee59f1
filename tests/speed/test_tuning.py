import dataclasses
import gc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hf_clm
from hf_clm.data.workload import Workload
from hf_clm.speed import attention, compiling, memory, passes, selection
from tests import support
from tests.support import distance, logged


def test_the_largest_pass_that_fits_is_chosen():
    def needed(rows, recompute):
        return 10 + rows * (2 if recompute else 10)

    def chosen(room, merge=True, length=1024):
        return passes.choose(4, 48, length, room, needed, merge, False)

    assert chosen(1000) == passes.Passes(48)
    assert chosen(200) == passes.Passes(16)
    assert chosen(1000, length=8192) == passes.Passes(8)
    assert chosen(1000, merge=False) == passes.Passes(4)
    assert chosen(35) == passes.Passes(2)
    assert chosen(15) == passes.Passes(2, recompute=True)


def test_a_micro_batch_that_does_not_fit_is_split_and_then_recomputed(settings, monkeypatch):
    hf_clm.train(settings, output_dir="roomy")
    monkeypatch.setattr(memory, "capacity", lambda *_: 1)
    trainer = hf_clm.train(settings)
    assert trainer.tuning.passes == passes.Passes(1, recompute=True) and trainer.model.is_gradient_checkpointing
    assert distance("out", "roomy") < 1e-5


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("recompute", [False, True])
def test_the_traced_memory_is_that_of_a_real_pass(kind, recompute):
    model, args = (
        support.tiny_model(kind),
        hf_clm.ClmTrainingArguments("out", use_cpu=True, gradient_accumulation_steps=2),
    )
    objective = selection.expected_objective(model, args, Workload(64, 64))
    estimate = memory._traced(objective, args, 8, 64, recompute)
    if recompute:
        model.activation_checkpointing_enable()
    batch = objective.layout.arrange({"input_ids": torch.zeros(8, 64, dtype=torch.long)}, model.device)
    with objective.active(True):
        objective.loss(model.train(), batch).backward()
        objective.head.kept.clear()  # the logits' buffer is part of the estimate
        gc.collect()  # or older tensors are freed within the profile
        with torch.profiler.profile(profile_memory=True) as profiler:
            objective.loss(model, batch).backward()
    changes = sorted(
        (e.start_ns(), e.nbytes()) for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"
    )
    assert estimate == pytest.approx(int(torch.tensor([size for _, size in changes]).cumsum(0).max()), rel=0.1)
    assert memory.rough_activation_memory(objective, args, 8, 64, recompute) > estimate


@given(st.lists(st.integers(1, 300), min_size=1, max_size=6))
def test_the_block_mask_is_causal_within_documents(lengths):
    mask, total = attention.block_mask(lengths, torch.device("cpu")), sum(lengths)
    places = torch.arange(total)
    wanted = torch.block_diag(*(torch.ones(n, n).tril() for n in lengths)).bool()

    def spread(counts, indices):
        blocks = torch.zeros(indices.shape[-2:], dtype=torch.bool)
        for row, count in enumerate(counts[0, 0]):
            blocks[row, indices[0, 0, row, :count].long()] = True
        return blocks[places[:, None] // 128, places // 128]

    partial = spread(mask.kv_num_blocks, mask.kv_indices) & mask.mask_mod(0, 0, places[:, None], places)
    assert torch.equal(partial | spread(mask.full_kv_num_blocks, mask.full_kv_indices), wanted)


def test_the_flex_layout_gives_each_documents_own_scores(monkeypatch):
    from torch.nn.attention.flex_attention import flex_attention

    monkeypatch.setattr(attention, "_compiled_flex", lambda: flex_attention)
    model, rows = support.tiny_model("llama"), support.id_rows(9, 5, 40)
    objective = selection.expected_objective(model, hf_clm.ClmTrainingArguments("out", use_cpu=True), Workload(40, 20))
    batch = dataclasses.replace(objective.layout, flex=True).arrange(
        hf_clm.ClmCollator()([{"input_ids": r} for r in rows]), model.device
    )
    assert batch.inputs["input_ids"].shape[1] % 128 == 0
    assert objective.scores(batch)[0].sum().item() / batch.predicted == pytest.approx(
        support.mean_loss(model, rows), rel=1e-5
    )


def test_compilation_is_chosen_by_the_length_of_the_run():
    gpt2_step = 0.86e9 * 65536
    assert not compiling.repays(20 * gpt2_step, 989e12) and compiling.repays(5000 * gpt2_step, 989e12)
    assert compiling.launch_bound(gpt2_step / 8, 989e12) and not compiling.launch_bound(gpt2_step, 989e12)


@pytest.mark.slow
@pytest.mark.parametrize("packing", [True, False])
def test_nothing_recompiles_after_the_start(packing, settings):
    graphs = []

    class Freeze(hf_clm.ProgressBarCallback):
        def on_train_begin(self, *args, **kwargs):
            super().on_train_begin(*args, **kwargs)
            graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    settings |= {"packing": packing, "block_size": 16, "dataloader_drop_last": False}
    hf_clm.train(settings, output_dir="eager")
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    trainer = hf_clm.train(settings, torch_compile_backend="aot_eager", callbacks=[Freeze()])
    assert "compiled whole" in trainer.tuning.parts
    assert 0 < graphs[0] == torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert distance("out", "eager") < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("backend", [{}, {"fsdp": True}], ids=str)
def test_blocks_compile_on_two_processes(backend, settings):
    settings |= {"packing": True, "block_size": 16}
    hf_clm.train(settings, output_dir="eager")
    assert "compiled per block" in support.launch({**settings, **backend, "torch_compile_backend": "aot_eager"}, 2)
    assert distance("out", "eager") < 1e-5


def test_a_compiler_that_fails_turns_only_itself_off(settings, capsys):
    trainer = hf_clm.train(settings, torch_compile_backend="no_such_backend", max_steps=1)
    assert "compilation is off" in capsys.readouterr().out and trainer.tuning.objective.head


def test_fp8_emulated(settings):
    with pytest.raises(hf_clm.UserError, match="fp8 needs an NVIDIA GPU"):
        hf_clm.train(settings, fp8=True)
    hf_clm.train(settings, output_dir="exact")
    assert "fp8 in 14 layers" in hf_clm.train(settings, fp8="emulate").tuning.parts
    assert logged("out", "train/loss") == pytest.approx(logged("exact", "train/loss"), abs=0.02)
    assert 0 < distance("out", "exact") < 0.02


def test_profile_steps(settings, capsys):
    hf_clm.train(settings, profile_steps=2)
    output = capsys.readouterr().out
    assert all(
        part in output for part in ("over 2 steps", "data", "forward and backward", "optimizer", "communication")
    )
    assert any(
        "AdamW.step" in event.get("name", "")
        for event in support.read("out/profile", "trace-rank0.json")["traceEvents"]
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "given",
    [
        {},
        {"fp16": True},
        {"torch_compile": True},
        {"isolate_documents": True},
        {"packing": False},
        {"deepspeed": support.zero(2)},
    ],
    ids=str,
)
def test_300_steps_of_real_text_on_a_gpu_end_where_the_plain_path_does(given):
    quickstart = support.read(support.ROOT / "run_configs", "quickstart.json")
    shared = {**quickstart, "max_steps": 300, "gradient_accumulation_steps": 2, **given}
    support.launch({**shared, "run_name": "plain", "fast": False, "torch_compile": False})
    output = support.launch({**shared, "run_name": "tuned"})
    assert " is off" not in output and "merged" in output
    assert logged("runs/tuned", "eval/loss")[-1] == pytest.approx(logged("runs/plain", "eval/loss")[-1], rel=0.01)
