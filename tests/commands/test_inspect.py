"""hf-clm inspect."""

import contextlib
import io
import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import hf_clm
from hf_clm.cli import main
from hf_clm.commands.sample_choice import ChosenSample
from hf_clm.commands.sample_view import as_text, view_of
from hf_clm.data.sampling.packing import sample
from hf_clm.speed.objective import Objective
from tests import support
from tests.data.test_whole_rows import answered
from tests.support import without, write_jsonl


@pytest.fixture
def inspect(capsys):
    def run(settings, *flags, status=0):
        Path("run.json").write_text(json.dumps(settings))
        capsys.readouterr()
        assert main(["inspect", "run.json", *flags]) == status
        output = capsys.readouterr()
        if status:
            return output.err
        return json.loads(output.out)["samples"] if "--json" in flags else output.out

    return run


def test_a_chat_with_its_answer_marked(text_settings, inspect, monkeypatch):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", None)
    turns = [{"role": "user", "content": "the \x1b[2J cat\r\u202e"}, {"role": "assistant", "content": "東京 😀"}]
    settings = without(text_settings, "validation_file") | {"train_file": write_jsonl("c.jsonl", [{"messages": turns}])}
    # One row is less than a global batch.
    output = inspect(settings | {"chat_template": "chatml", "assistant_only_loss": True, "block_size": 64})
    assert "context | the \\x1b[2J cat\\x0d\\u202e" in output and "\x1b" not in output
    assert [line for line in output.splitlines() if line.startswith("   TARGET")] == [
        "   TARGET | 東京 😀<|endoftext|>"
    ]
    assert not Path("out").exists() and not Path("runs").exists()

    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="ascii")) as pipe:
        assert main(["inspect", "run.json"]) == 0
    assert b"TARGET | \\u6771\\u4eac" in pipe.buffer.getvalue()


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "more",
    [
        {"packing": "whole", "too_long": "truncate"},
        {},
        {"packing": True},
        {"packing": True, "isolate_documents": True},
        {"packing": True, "too_long": "truncate", "streaming": True, "shuffle_buffer": 5},
    ],
    ids=str,
)
def test_it_marks_what_the_loss_counts_in_each_step(more, settings, inspect, monkeypatch):
    mix = [write_jsonl("a.jsonl", answered(20)), write_jsonl("b.jsonl", support.id_rows(20, 3, 9))]
    settings = without(settings, "validation_file") | {"train_file": mix, "block_size": 16, "max_steps": 2} | more
    settings |= {"per_device_train_batch_size": 8}
    in_loss = []
    loss = Objective.loss

    def recording(self, wrapped, batch, *more):
        in_loss.append(sorted(batch.targets[batch.targets != -100].tolist()))
        return loss(self, wrapped, batch, *more)

    monkeypatch.setattr(Objective, "loss", recording)
    hf_clm.train(settings)
    first_sixteen = inspect(settings, "-n", "16", "--json")
    for step, targets in enumerate(in_loss[-2:], start=1):
        shown = [each for each in first_sixteen if each["step"] == step]
        marked = [each["input_ids"][s["start"] : s["end"]] for each in shown for s in each["spans"] if s["target"]]
        assert sorted(token for span in marked for token in span) == targets
    assert inspect(settings, "--step", "2", "--json") == shown


@pytest.mark.parametrize("streaming", [False, True])
def test_the_rows_of_a_packed_block_and_ids_without_a_tokenizer(streaming, settings, inspect):
    settings |= {"train_file": write_jsonl("a.jsonl", [[5, 6, 2], [7, 8, 9, 2]] * 8), "packing": True, "block_size": 6}
    settings |= {"streaming": streaming, "max_steps": 1, "train_sampling_strategy": "sequential"}
    assert inspect(settings, "--index", "1").splitlines()[1:7] == [
        "  --------+-- row 1 of 3",
        "  context | 2",
        "  --------+-- row 2 of 3",
        "   TARGET | 5 6 2",
        "  --------+-- row 3 of 3",
        "   TARGET | 7 8",
    ]


def test_evaluation_sets(settings, inspect):
    sets = {"one": write_jsonl("one.jsonl", [[3, 4], [5, 6]]), "two": write_jsonl("two.jsonl", [[7, 8]])}
    settings |= {"validation_file": sets}
    shown = [(each["eval_set"], each["input_ids"]) for each in inspect(settings, "--eval", "--json")]
    assert shown == [("one", [3, 4]), ("one", [5, 6]), ("two", [7, 8])]
    assert "Evaluation sample 1 of one (one.jsonl): 2 tokens, 1 target" in inspect(settings, "--eval_set", "one")
    assert "Choose from one, two" in inspect(settings, "--eval_set", "three", status=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--index", "50"], "the training data has 50 samples"),
        (["--index", "-1"], "whole numbers from 0"),
        (["--index", "1", "-n", "2"], "takes no --samples"),
        (["--step", "13"], "past the run's 12 steps"),
        (["--eval", "--eval_strategy", "no"], "evaluates nothing"),
    ],
)
def test_mistakes(flags, message, settings, inspect):
    assert message in inspect(settings, *flags, status=2)


def byte_fallback_tokenizer():
    """As Llama 2's: a word's first piece holds its space, and an unknown character falls apart into its bytes."""
    pieces = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    core.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize("make_tokenizer", [support.tiny_tokenizer, byte_fallback_tokenizer])
def test_a_span_breaks_no_character_and_loses_no_space(make_tokenizer):
    tokenizer = make_tokenizer()
    text = "a a 😀😀😀 a"
    ids = tokenizer(text, return_tensors="np")["input_ids"][0]
    first_byte = len(tokenizer("a a ")["input_ids"])
    for prompt in range(1, len(ids)):
        labels = ids.copy()
        labels[:prompt] = -100
        view = view_of(ChosenSample(sample(ids, labels), row_starts=[0], index=0, source=None), tokenizer)
        context, target = (span["text"] for span in view["spans"])
        assert context + target == text and "\ufffd" not in as_text(view)
        assert context.count("😀") == min(3, max(0, prompt - first_byte) // 4)
