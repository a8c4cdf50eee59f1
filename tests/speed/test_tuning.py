import gc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hf_clm
from hf_clm.data.sampling.workload import Workload
from hf_clm.speed import memory, micro_batches
from hf_clm.speed.layout import Layout, Padding
from hf_clm.speed.objective import Objective
from hf_clm.speed.speed_ups import document_mask, flex_attention, one_by_one, unpadded_layers
from hf_clm.speed.tuning import expected_tuning
from hf_clm.system.device import device_at
from tests import support
from tests.support import distance, logged

CPU = device_at(torch.device("cpu"))


def test_the_largest_pass_that_fits_is_chosen():
    def needed(rows, recompute):
        return 10 + rows * (2 if recompute else 10)

    def chosen(room, merge=True, length=1024):
        return micro_batches.choose(4, 48, length, room, needed, merge, False)

    assert chosen(1000) == micro_batches.MicroBatchPlan(48)
    assert chosen(200) == micro_batches.MicroBatchPlan(16)
    assert chosen(1000, length=8192) == micro_batches.MicroBatchPlan(8)
    assert chosen(1000, merge=False) == micro_batches.MicroBatchPlan(4)
    assert chosen(35) == micro_batches.MicroBatchPlan(2)
    assert chosen(15) == micro_batches.MicroBatchPlan(2, recompute=True)


def test_a_micro_batch_that_does_not_fit_is_split_and_then_recomputed(settings, monkeypatch):
    hf_clm.train(settings, output_dir="roomy")
    support.give_the_cpu(monkeypatch, memory=1)
    trainer = hf_clm.train(settings)
    assert (
        trainer.tuning.micro_batch_plan == micro_batches.MicroBatchPlan(1, recompute=True)
        and trainer.model.is_gradient_checkpointing
    )
    assert distance("out", "roomy") < 1e-5


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("recompute", [False, True])
def test_the_traced_memory_is_that_of_a_real_pass(kind, recompute):
    model, args = (
        support.tiny_model(kind),
        hf_clm.ClmTrainingArguments("out", use_cpu=True, gradient_accumulation_steps=2),
    )
    setup = support.setup_for(model, args, Workload(64, 64), CPU)
    objective = expected_tuning(setup).objective
    estimate = memory._traced(objective, setup, 8, 64, recompute)
    if recompute:
        model.activation_checkpointing_enable()
    batch = objective.arrange({"input_ids": torch.zeros(8, 64, dtype=torch.long)})
    with objective.active(True):
        objective.loss(model.train(), batch).backward()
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
    mask, total = flex_attention.block_mask(lengths, CPU), sum(lengths)
    places = torch.arange(total)
    wanted = torch.block_diag(*(torch.ones(n, n).tril() for n in lengths)).bool()

    def spread(counts, indices):
        blocks = torch.zeros(indices.shape[-2:], dtype=torch.bool)
        for row, count in enumerate(counts[0, 0]):
            blocks[row, indices[0, 0, row, :count].long()] = True
        return blocks[places[:, None] // 128, places // 128]

    partial = spread(mask.kv_num_blocks, mask.kv_indices) & mask.mask_mod(0, 0, places[:, None], places)
    assert torch.equal(partial | spread(mask.full_kv_num_blocks, mask.full_kv_indices), wanted)


@pytest.mark.parametrize("part", [flex_attention, one_by_one, unpadded_layers, document_mask])
@pytest.mark.parametrize("padding", [Padding(), Padding(rows=12, length=50), Padding(sizes_per_doubling=8, longest=50)])
def test_each_layout_gives_each_documents_own_scores(part, padding, monkeypatch):
    monkeypatch.setattr(flex_attention, "_compiled_alone", lambda: flex_attention.flex_attention)
    model, rows = support.tiny_model("llama"), support.id_rows(9, 5, 40)
    objective = Objective(model, CPU, layout=Layout(maskless=True, by_document=part.arrange, padding=padding))
    batch = objective.arrange(hf_clm.ClmCollator()([{"input_ids": row} for row in rows]))
    assert part is not flex_attention or batch.inputs["input_ids"].shape[1] % 128 == 0
    assert objective.scores(batch)[0].sum().item() / batch.predicted == pytest.approx(
        support.mean_loss(model, rows), rel=1e-5
    )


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

    class Freeze(hf_clm.ProgressBarCallback):
        def on_train_begin(self, *args, **kwargs):
            super().on_train_begin(*args, **kwargs)
            graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    settings |= {"packing": packing, "block_size": 16, "dataloader_drop_last": False}
    hf_clm.train(settings, output_dir="eager")
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    trainer = hf_clm.train(settings, torch_compile_backend="aot_eager", callbacks=[Freeze()])
    assert "compiled whole" in trainer.tuning.speed_ups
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
    assert "fp8 in 14 layers" in hf_clm.train(settings, fp8="emulate").tuning.speed_ups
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
    assert " is off" not in output and "warning:" not in output and "merged" in output
    assert logged("runs/tuned", "eval/loss")[-1] == pytest.approx(logged("runs/plain", "eval/loss")[-1], rel=0.01)
