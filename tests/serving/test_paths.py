from rlkernels.cli import main


def test_the_home_of_an_unknown_user_is_a_missing_folder(capsys):
    assert main(["calibrate", "saved.jsonl", "--model", "~no-such-user/model"]) == 2
    assert "~no-such-user/model is not a folder" in capsys.readouterr().err
