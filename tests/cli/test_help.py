"""`--help` holds each command's reference."""

import pytest

from rlkernels import cli


def help_text(capsys, *command):
    with pytest.raises(SystemExit) as end:
        cli.main([*command, "--help"])
    assert end.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("name", cli._COMMANDS)
def test_the_details_follow_the_options_and_fit_a_terminal(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    details = cli._COMMANDS[name].__doc__.partition("\n\n")[2]
    text = help_text(capsys, name)
    assert details and text.endswith(details)
    assert max(map(len, text.splitlines())) < 80
    assert " ".join(details.split()[:5]) not in " ".join(help_text(capsys).split())
