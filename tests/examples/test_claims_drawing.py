from contextlib import closing

import claims
import pytest
import server
from client import TASKS, Environment, EnvironmentFailure

from tests.examples import case_files


@pytest.fixture(scope="module")
def url():
    with case_files.serve() as url:
        yield url


def test_training_claims_are_balanced_and_never_held_out_ones(capsys):
    with server.serve() as url, closing(Environment(url)) as env:
        held_out = claims.draw_claims(env, 6, 0)
        training = claims.draw_claims(env, 6, 0, unlike=frozenset(claim.text for claim in held_out))
    assert [claim.task_id for claim in training] == [*TASKS, *TASKS]
    assert not {claim.text for claim in held_out} & {claim.text for claim in training}
    assert claims.describe(env, training, held_out)["evaluation_reuses_training"] == 0
    assert not capsys.readouterr().out


def test_reuse_and_the_fields_left_out_are_told(url, capsys):
    with closing(Environment(url)) as env:
        training, evaluation = claims.split(env, 6, 3)
    assert training[0].text == (
        "Hail cracked two panes of the greenhouse. The bill is for 200 pounds. The owner signed the form."
    )
    told = claims.describe(env, training, evaluation)
    # Only the clean claim has no second text to train on.
    assert told["evaluation_reuses_training"] == 1
    assert told["fields_shown"] == ["documents.content", "incident.description"]
    assert told["fields_left_out"] == [
        *("available_actions", "claim_id", "documents.doc_id", "documents.metadata", "incident.town"),
        *("max_steps", "message", "metadata", "reward_breakdown", "task_id"),
    ]
    printed = capsys.readouterr().out
    assert "Evaluation reuses training claims: 1 of its 3" in printed
    assert str(told["fields_left_out"]) in printed


def test_the_user_chooses_fields(url):
    with closing(Environment(url, fields=["incident"])) as env:
        assert env.claim(TASKS[0], 0).text == f"incident.town: Leeds {case_files.STORIES[TASKS[0]]}"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (["task_id"], "task_id names the task or a decision"),
        (["incident", "message"], "message names the task or a decision"),
        (["available_actions"], "available_actions names the task or a decision"),
        (["story"], "nothing is left to show of the fields .*incident.town"),
        (["incident", "document"], "no observation of .* has document$"),
    ],
)
def test_a_label_or_an_unknown_field_is_refused(url, fields, message):
    with closing(Environment(url, fields=fields)) as env, pytest.raises(EnvironmentFailure, match=message):
        claims.split(env, 3, 3)
