"""Micro-batch sizes, memory, layouts, compilation and fp8."""

import gc
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hf_clm
from hf_clm.data.sampling.workload import Workload
from hf_clm.speed import memory, micro_batches
from hf_clm.speed.layout import Layout, Padding
from hf_clm.speed.micro_batches import MicroBatchPlan
from hf_clm.speed.objective import Objective
from hf_clm.speed.speed_ups import document_mask, flex_attention, one_by_one, unpadded_layers
from hf_clm.speed.tuning import expected_tuning
from hf_clm.system.device import device_at
from tests import support
from tests.support import distance, logged

CPU = device_at(torch.device("cpu"))


def test_the_largest_micro_batch_that_fits_is_chosen():
    def bytes_needed(plan):
        return 10 + plan.size * (2 if plan.recompute else 10)

    def chosen(room, may_merge=True, length=1024):
        return micro_batches.largest_that_fits(
            MicroBatchPlan(4), bytes_needed, room=room, share=48, length=length, may_merge=may_merge
        )

    assert chosen(1000) == MicroBatchPlan(48)
    assert chosen(200) == MicroBatchPlan(16)
    assert chosen(1000, length=8192) == MicroBatchPlan(8)
    assert chosen(1000, may_merge=False) == MicroBatchPlan(4)
    assert chosen(35) == MicroBatchPlan(2)
    assert chosen(15) == MicroBatchPlan(2, recompute=True)


def test_a_micro_batch_that_does_not_fit_is_split_and_then_recomputed(settings, monkeypatch):
    hf_clm.train(settings, output_dir="roomy")
    support.give_the_cpu(monkeypatch, memory=1)
    trainer = hf_clm.train(settings)
    assert trainer.tuning.micro_batch_plan == MicroBatchPlan(1, recompute=True)
    assert "micro-batches split from 2 samples to 1, activation checkpointing, to fit" in trainer.tuning.labels
    assert trainer.model.is_gradient_checkpointing
    assert distance("out", "roomy") < 1e-5


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("recompute", [False, True])
def test_the_traced_memory_is_that_of_a_real_pass(kind, recompute):
    model = support.tiny_model(kind)
    args = hf_clm.ClmTrainingArguments("out", use_cpu=True, gradient_accumulation_steps=2)
    setup = support.setup_for(model, args, Workload(length=64, typical_length=64), device=CPU)
    objective = expected_tuning(setup).objective
    estimate = memory._traced_activation_memory(objective, setup, rows=8, recompute=recompute)
    if recompute:
        model.activation_checkpointing_enable()
    batch = objective.arrange({"input_ids": torch.zeros(8, 64, dtype=torch.long)})
    with objective.active(maskless=True):
        objective.loss(model.train(), batch).backward()
        gc.collect()  # Otherwise older tensors are freed within the profile.
        with torch.profiler.profile(profile_memory=True) as profiler:
            objective.loss(model, batch).backward()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(event.nbytes() for event in events))
    assert estimate == pytest.approx(peak, rel=0.1)
    assert memory.rough_activation_memory(objective, setup, rows=8, recompute=recompute) > estimate


@given(st.lists(st.integers(1, 300), min_size=1, max_size=6))
def test_the_block_mask_is_causal_within_documents(lengths):
    mask = flex_attention.block_mask(lengths, CPU)
    places = torch.arange(sum(lengths))
    wanted = torch.block_diag(*(torch.ones(n, n).tril() for n in lengths)).bool()

    def by_token(counts, indices):
        blocks = torch.zeros(indices.shape[-2:], dtype=torch.bool)
        for row, count in enumerate(counts[0, 0]):
            blocks[row, indices[0, 0, row, :count].long()] = True
        return blocks[places[:, None] // 128, places // 128]

    partial = by_token(mask.kv_num_blocks, mask.kv_indices) & mask.mask_mod(0, 0, places[:, None], places)
    assert torch.equal(partial | by_token(mask.full_kv_num_blocks, mask.full_kv_indices), wanted)


@pytest.mark.parametrize("speed_up", [flex_attention, one_by_one, unpadded_layers, document_mask])
@pytest.mark.parametrize("padding", [Padding(), Padding(rows=12, length=50), Padding(sizes_per_doubling=8, longest=50)])
def test_each_layout_gives_each_documents_own_scores(speed_up, padding, monkeypatch):
    monkeypatch.setattr(flex_attention, "_compiled_alone", lambda: flex_attention.flex_attention)
    model = support.tiny_model("llama")
    rows = support.id_rows(9, shortest=5, longest=40)
    objective = Objective(model, CPU, layout=Layout(maskless=True, by_document=speed_up.arrange, padding=padding))
    batch = objective.arrange(hf_clm.ClmCollator()([{"input_ids": row} for row in rows]))
    if speed_up is flex_attention:
        assert batch.length % 128 == 0
    losses, _, _ = objective.scores(batch)
    assert losses.sum().item() / batch.predicted == pytest.approx(support.mean_loss(model, rows), rel=1e-5)


def test_rows_padded_on_the_left_keep_their_mask_in_a_compiled_shape():
    batch = {"input_ids": torch.ones(2, 4, dtype=torch.long), "attention_mask": torch.tensor([[0, 0, 1, 1], [1] * 4])}
    arranged = Layout(maskless=True, padding=Padding(rows=2, length=4)).arrange(batch, CPU)
    assert not arranged.maskless and torch.equal(arranged.inputs["attention_mask"], batch["attention_mask"])


def test_rounding_leaves_few_shapes_and_little_padding():
    padding = Padding(sizes_per_doubling=8, longest=4000)
    lengths = {length: padding.row_length(length) for length in range(1, 4001)}
    assert len(set(lengths.values())) == 32 and max(lengths.values()) == 4000
    assert all(length <= padded <= max(length + 63, 1.125 * length) for length, padded in lengths.items())


@pytest.mark.slow
@pytest.mark.parametrize("packing", [True, False])
def test_nothing_recompiles_after_the_start(packing, settings):
    graphs = []

    class CountGraphs(hf_clm.ProgressBarCallback):
        def on_train_begin(self, *args, **kwargs):
            super().on_train_begin(*args, **kwargs)
            graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    settings |= {"packing": packing, "block_size": 16, "dataloader_drop_last": False}
    hf_clm.train(settings, output_dir="eager")
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    trainer = hf_clm.train(settings, torch_compile_backend="aot_eager", callbacks=[CountGraphs()])
    assert "compiled whole" in trainer.tuning.labels
    assert 0 < graphs[0] == torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert distance("out", "eager") < 1e-5


def test_a_compiler_that_fails_turns_only_itself_off(settings, capsys):
    @torch._dynamo.register_backend
    def always_fails(graph, inputs):
        raise RuntimeError("no compiler here")

    trainer = hf_clm.train(settings, torch_compile_backend="always_fails", max_steps=1)
    assert "compilation is off" in capsys.readouterr().out and trainer.tuning.objective.head


def test_fp8_emulated(settings):
    with pytest.raises(hf_clm.UserError, match="fp8 needs an NVIDIA GPU"):
        hf_clm.train(settings, fp8=True)
    hf_clm.train(settings, output_dir="exact")
    assert "fp8 in 14 layers" in hf_clm.train(settings, fp8="emulate").tuning.labels
    assert logged("out", "train/loss") == pytest.approx(logged("exact", "train/loss"), abs=0.02)
    assert 0 < distance("out", "exact") < 0.02


def test_profile_steps(settings, capsys):
    hf_clm.train(settings, profile_steps=2)
    output = capsys.readouterr().out
    for words in ("over 2 steps", "data", "forward and backward", "optimizer", "communication"):
        assert words in output
    events = support.read("out/profile", "trace-rank0.json")["traceEvents"]
    assert any("AdamW.step" in event.get("name", "") for event in events)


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
    assert " is off" not in output and "warning:" not in output and "merged" in output
    assert logged("runs/tuned", "eval/loss")[-1] == pytest.approx(logged("runs/plain", "eval/loss")[-1], rel=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "given",
    [
        {"load_in_4bit": True},
        {"load_in_4bit": True, "use_bnb_nested_quant": True, "torch_compile": True},
        {"load_in_4bit": True, "use_dora": True, "activation_checkpointing": True},
        {"load_in_8bit": True},
    ],
    ids=str,
)
def test_qlora_on_a_gpu_ends_where_bitsandbytes_own_layers_do(given, settings):
    shared = {**support.without(settings, "use_cpu"), "lora_r": 4, "max_steps": 30, **given}
    support.launch({**shared, "output_dir": "plain", "fast": False, "torch_compile": False})
    output = support.launch(shared)
    assert " is off" not in output and "warning:" not in output and "dequantized for each matmul" in output
    assert logged("out", "eval/loss")[-1] == pytest.approx(logged("plain", "eval/loss")[-1], rel=0.01)
