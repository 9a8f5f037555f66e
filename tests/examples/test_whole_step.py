import re
import runpy
from pathlib import Path

import pytest


def test_it_runs_fewer_tokens_for_the_same_gradient(capsys):
    pytest.importorskip("transformers", minversion="5.2")
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "whole_step.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert re.search(r"each sequence alone +4,472 .*\nmodel_policy_backward +888 ", output)
    assert float(re.search(r"differ by (\S+)", output)[1]) < 1e-5
