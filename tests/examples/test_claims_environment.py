import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import report
import server
from answers import CONFIDENCES, DECISIONS, Answer, format_penalty, parse
from client import TASKS, Claim, Environment, EnvironmentFailure

ANSWER = Answer("deny_claim", "MED", "forged")
CLAIM = Claim("clean_claim", 0, "a claim")
GRADED = {"observation": {"reward_breakdown": {"calibration": 0.5, "note": "x"}}, "reward": 0.6, "done": True}


@pytest.fixture(scope="module")
def env():
    with server.serve() as url, closing(Environment(url)) as env:
        yield env


class Scripted(BaseHTTPRequestHandler):
    """Another server of the protocol. It gives the replies in `faults[path]` first; None drops the connection."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, body, self.client_address))
        good = {"session_id": f"s{len(self.server.requests)}", "observation": self.server.observation}
        if self.path == "/step":
            good = {"session_id": body["session_id"], **GRADED}
        faults = self.server.faults.get(self.path)
        if (fault := faults.pop(0) if faults else (200, {})) is None:
            self.close_connection = True
            return
        status, changes = fault
        payload = (changes if isinstance(changes, str) else json.dumps({**good, **changes})).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    def log_message(self, *_):
        pass


@pytest.fixture
def other():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as other:
        other.requests, other.faults, other.observation = [], {}, {"claim": CLAIM.text}
        threading.Thread(target=other.serve_forever, args=(0.01,), daemon=True).start()
        with closing(Environment(f"http://127.0.0.1:{other.server_port}", pause=0)) as other.env:
            yield other
        other.shutdown()


def stepped_sessions(other):
    return [body["session_id"] for path, body, _ in other.requests if path == "/step"]


@pytest.mark.parametrize(("task", "right"), list(zip(TASKS, DECISIONS, strict=True)))
def test_rewards_follow_the_table(env, task, right):
    claim = env.claim(task, 7)
    for decision in DECISIONS:
        scores = [env.score(claim, Answer(decision, confidence, "x")) for confidence in CONFIDENCES]
        assert [score.reward for score in scores] == ([1.0, 0.6, 0.1] if decision == right else [-0.8, -0.2, 0.0])
        calibration = [0.99, 0.75, 0.19] if decision == right else [0.19, 0.75, 0.99]
        assert [score.components["calibration"] for score in scores] == pytest.approx(calibration)
        assert {score.components["decision_accuracy"] for score in scores} == {decision == right}


def test_claims_are_seeded_and_evidence_must_come_from_them(env):
    claims = [env.claim("clean_claim", seed) for seed in (1, 1, 2)]
    assert claims[0].text == claims[1].text != claims[2].text
    reasons = (claims[0].text, claims[0].text.split()[-1], "a hunch")
    scores = [env.score(claims[0], ANSWER._replace(reason=reason)) for reason in reasons]
    assert [score.components["evidence_quality"] for score in scores] == [1, 0.5, 0]


def test_the_server_refuses_bad_requests_and_a_second_step(env):
    with httpx.Client(base_url=env.url, trust_env=False) as http:
        assert http.get("/health").json() == {"status": "healthy"}
        assert http.post("/reset", content="{").status_code == 422
        session = http.post("/reset", json={"task_id": "clean_claim", "seed": 0}).json()["session_id"]
        step = {"session_id": session, "action": {"action_type": "deny_claim"}}
        assert http.post("/step", json=step).status_code == 422
        step["action"]["confidence"] = "LOW"
        assert [http.post("/step", json=step).status_code for _ in range(2)] == [200, 404]
    with pytest.raises(EnvironmentFailure, match="task_id must be one of"):
        env.claim("no_such_task", 0)


def test_the_server_stops_with_its_block():
    with server.serve() as url:
        assert httpx.get(f"{url}/health", trust_env=False).is_success
    with closing(Environment(url, pause=0)) as env, pytest.raises(EnvironmentFailure, match="ConnectError"):
        env.check_health()


def test_requests_follow_the_protocol_over_one_connection(other):
    assert [other.env.score(CLAIM, ANSWER) for _ in range(3)] == [(0.6, {"calibration": 0.5})] * 3
    action = {
        "action_type": "deny_claim",
        "confidence": "MED",
        "parameters": {"reason": "forged"},
        "reasoning": "forged",
    }
    assert [request[:2] for request in other.requests[:2]] == [
        ("/reset", {"task_id": "clean_claim", "seed": 0}),
        ("/step", {"session_id": "s1", "action": action}),
    ]
    assert len({address for *_, address in other.requests}) == 1


@pytest.mark.parametrize(
    "fault",
    [
        None,
        (500, {}),
        (404, {}),
        (429, {}),
        (200, "<html>"),
        (200, "[]"),
        (200, {"reward": None}),
        (200, {"reward": float("nan")}),
        (200, {"reward": 0, "done": False}),
        (200, {"reward": 0, "observation": {"reward_breakdown": {}}}),
        (200, {"reward": 0, "session_id": "a new one"}),
    ],
    ids=str,
)
def test_a_failed_step_is_played_again_as_a_new_episode_and_then_raises(other, fault):
    other.faults["/step"] = [fault]
    assert other.env.score(CLAIM, ANSWER).reward == 0.6
    other.faults["/step"] = [fault] * 4
    with pytest.raises(EnvironmentFailure, match="failed to score clean_claim with seed 0 in 4 attempts"):
        other.env.score(CLAIM, ANSWER)
    assert len(stepped_sessions(other)) == len(set(stepped_sessions(other))) == 6


def test_a_graded_zero_is_a_reward(other):
    other.faults["/step"] = [(200, {"reward": 0})]
    assert other.env.score(CLAIM, ANSWER).reward == 0


def test_a_refused_request_is_not_repeated(other):
    other.faults["/step"] = [(422, "confidence is required")]
    with pytest.raises(EnvironmentFailure, match="422: confidence is required"):
        other.env.score(CLAIM, ANSWER)
    assert len(stepped_sessions(other)) == 1


def test_an_unknown_task_is_named(other):
    other.faults["/reset"] = [(500, "Internal Server Error")] * 4
    with pytest.raises(EnvironmentFailure, match=r"start odd_claim with seed 3.*500"):
        other.env.claim("odd_claim", 3)


def test_an_answer_is_never_scored_against_another_claim(other):
    other.observation = {"claim": "another"}
    with pytest.raises(EnvironmentFailure, match="another claim for the same seed"):
        other.env.score(CLAIM, ANSWER)
    assert not stepped_sessions(other)


def test_a_structured_observation_is_shown_without_its_scores(other):
    labels = {"task_id": "t1", "kind": "clean_claim", "expected": "approve_claim", "metadata": {"easy": True}}
    other.observation = {"documents": [{"id": "OK-1", "kind": "invoice"}], "reward_breakdown": {"total": 0}, **labels}
    assert other.env.claim("clean_claim", 0).text == "documents.kind: invoice"


def test_parsing_and_the_graded_penalty():
    assert (
        parse(str(ANSWER)) == parse("Well.\r\n decision: DENY_CLAIM \r\nConfidence:med\r\nREASON: forged\r\n") == ANSWER
    )
    broken = ["deny", "DECISION: deny_claim", "DECISION: deny_claim\nCONFIDENCE: MED\nREASON: \n"]
    hedged = [f"DECISION: approve_claim\n{ANSWER}", str(ANSWER._replace(decision="approve_claim or deny_claim"))]
    assert [parse(text) for text in broken + hedged] == [None] * 5
    assert [format_penalty(text) for text in broken + hedged] == pytest.approx([-1.2, -1.05, -0.9, -0.9, -0.9])


def test_evaluation_has_no_penalty_in_it(env):
    claims = [env.claim(task, 0) for task in TASKS]
    scores = report.evaluate(env, claims, [str(ANSWER), str(ANSWER), "no idea"])
    measured = [scores[key] for key in ("reward", "reward_when_parsed", "parsed_fraction")]
    assert measured == pytest.approx([0.4 / 3, 0.2, 2 / 3])
    assert scores["components"]["decision_accuracy"] == pytest.approx(1 / 3)
    assert scores["accuracy_by_task"] == dict(zip(TASKS, (0, 1, 0), strict=True))
    best = report.best_constant_answer(env, claims)
    assert (best["confidence"], best["reward"]) == ("MED", pytest.approx(0.2 / 3))
