"""Task scores on two processes: those of lm_eval on the export, and the same weights as without tasks."""

import pytest

from tests import support
from tests.evaluation import task_files
from tests.support import zero

pytestmark = pytest.mark.slow
BACKENDS = {
    "ddp": {},
    "zero1": {"deepspeed": zero(1)},
    "zero2": {"deepspeed": zero(2)},
    "zero3": {"deepspeed": zero(3)},
    "zero3-lora": {"deepspeed": zero(3), "lora_r": 2},
    "fsdp": {"fsdp": True},
    "fsdp-lora": {"fsdp": True, "lora_r": 2},
}
WITH_AND_WITHOUT = """
hf_clm.train(settings, eval_tasks=["tasks"], eval_tasks_num_fewshot=1, eval_tasks_limit=3)
hf_clm.train(settings, output_dir="without", save_strategy="no")
"""


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_processes(backend, text_settings):
    task_files.write_all()
    task_files.write("writing", rows=task_files.examples(1, seed=2))  # So one rank generates, and the other does not.
    settings = {
        **text_settings,
        **BACKENDS[backend],
        "config_overrides": "attention_dropout=0.2",
        "per_device_eval_batch_size": 2,
        "max_eval_samples": 2,
        "max_steps": 2,
        "eval_steps": 1,
        "eval_on_start": True,
        "ddp_timeout": 120,
    }
    support.forked(settings, 2, support.script(WITH_AND_WITHOUT))

    before, halfway, final = task_files.logged_scores("out")
    assert final == pytest.approx(task_files.by_lm_eval("out", num_fewshot=1, limit=3), rel=1e-4)
    assert before["eval/prose/bits_per_byte"] > halfway["eval/prose/bits_per_byte"] > final["eval/prose/bits_per_byte"]
    assert support.distance("out", "without") == 0


def test_a_backend_that_casts_the_weights_comes_within_their_rounding(text_settings):
    file = task_files.write("prose")
    settings = {**text_settings, "fsdp": True, "bf16": True, "max_steps": 2}
    support.forked({**settings, "eval_tasks": [file], "eval_tasks_limit": 1}, 2)  # The second rank has no example.
    expected = task_files.by_lm_eval("out", ["prose"], limit=1)
    assert task_files.logged_scores("out") == [pytest.approx(expected, rel=3e-3)]
