"""Task scores during training, against the real lm_eval on the exports."""

import pytest

import hf_clm
from tests.evaluation.task_files import by_lm_eval, logged_scores, write_all

pytestmark = pytest.mark.slow


def test_every_kind_of_task_scores_as_lm_eval_does_on_each_export(text_settings, capfd):
    hf_clm.train(
        text_settings, eval_tasks=[write_all()], num_train_epochs=2, eval_tasks_num_fewshot=2, eval_tasks_limit=5
    )
    first, second = logged_scores("out")
    assert first == pytest.approx(by_lm_eval("out/epoch-1", num_fewshot=2, limit=5), rel=1e-4)
    assert second == pytest.approx(by_lm_eval("out", num_fewshot=2, limit=5), rel=1e-4)
