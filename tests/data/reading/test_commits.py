import sys

import pytest

from tests import support


@pytest.mark.slow
def test_a_run_keeps_to_its_commits_when_the_branches_move():
    support.finish([sys.executable, "-m", "tests.data.moving_hub"])
