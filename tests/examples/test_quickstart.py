import runpy
from pathlib import Path


def test_the_policy_learns_and_the_mask_acts(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "quickstart.py"), run_name="__main__")
    rows = [line.replace("%", "").split() for line in capsys.readouterr().out.splitlines()[2:]]
    rewards, masked = ([float(row[column]) for row in rows] for column in (1, 2))
    assert rewards[0] < 0.15 and rewards[-1] > 0.8
    assert max(masked) > 0.5
