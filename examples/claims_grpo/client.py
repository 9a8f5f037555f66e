"""The client of a reward environment. It returns the server's own score or raises: it never makes one up.

Any server of this protocol will do, such as the public https://github.com/AniketAslaliya/debateFloor. It must know
the tasks `clean_claim`, `contradictory_claim` and `distribution_shift_claim`. A task and a seed always give one claim.

    GET /health   -> {"status": "healthy"}
    POST /reset   {task_id, seed} -> {session_id, observation}
    POST /step    {session_id, action: {action_type, confidence, parameters: {reason}, reasoning}}
                  -> {session_id, observation, reward, done}

A graded observation holds its component scores in `reward_breakdown` or `rubric_components`. A failed episode is tried
up to four times, and a `/step` is never repeated.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import httpx
import observations
from answers import Answer

TASKS = ("clean_claim", "contradictory_claim", "distribution_shift_claim")
_SCORE_KEYS = ("reward_breakdown", "rubric_components")
_LOST_OR_BUSY = (404, 408, 409, 410, 429)
T = TypeVar("T")
logger = logging.getLogger(__name__)


class EnvironmentFailure(RuntimeError):
    """The server refused a request, or kept failing."""


class _BadReply(Exception):
    """A failure that a new episode may not meet."""


class Claim(NamedTuple):
    task_id: str
    seed: int
    text: str


class Score(NamedTuple):
    reward: float
    components: dict[str, float]


class Environment:
    """Makes up to `attempts` attempts at each thing, each with a new episode, so it never repeats a `/step`.

    It tries again if the connection fails or times out, if the status is 5xx or in `_LOST_OR_BUSY`, or if a reply is
    not a graded episode. Any other error status, such as 422, stops it at once with the server's message. Requests go
    one at a time, so a server whose rewards depend on its history sees a fixed order. `fields` are `--claim-fields`.
    """

    def __init__(
        self, url: str, *, fields: Sequence[str] = (), attempts: int = 4, pause: float = 0.5, timeout: float = 30.0
    ) -> None:
        self.url, self.fields, self._attempts, self._pause = url, fields, attempts, pause
        self.fields_shown: set[str] = set()
        self.fields_left_out: set[str] = set()
        # One client keeps its connections alive. A proxy could not reach our loopback.
        is_local = httpx.URL(url).host in ("127.0.0.1", "localhost", "::1")
        self._http = httpx.Client(base_url=url, timeout=timeout, trust_env=not is_local)

    def close(self) -> None:
        self._http.close()

    def check_health(self) -> None:
        def attempt() -> None:
            if (status := self._request("GET", "/health").get("status")) != "healthy":
                raise _BadReply(f"/health gave the status {status!r}")

        self._retry(attempt, "report its health")

    def claim(self, task_id: str, seed: int) -> Claim:
        _, text = self._retry(lambda: self._reset(task_id, seed), f"start {task_id} with seed {seed}")
        return Claim(task_id, seed, text)

    def score(self, claim: Claim, answer: Answer) -> Score:
        # A /step whose reply was lost may still have counted, so it is never sent again: each attempt starts afresh.
        return self._retry(lambda: self._play(claim, answer), f"score {claim.task_id} with seed {claim.seed}")

    def _play(self, claim: Claim, answer: Answer) -> Score:
        session_id, text = self._reset(claim.task_id, claim.seed)
        if text != claim.text:
            raise _BadReply("/reset gave another claim for the same seed")
        action = {
            "action_type": answer.decision,
            "confidence": answer.confidence,
            "parameters": {"reason": answer.reason},
            "reasoning": answer.reason,
        }
        reply = self._request("POST", "/step", {"session_id": session_id, "action": action})
        observation = _as_dict(reply.get("observation"))
        scores = {name: value for key in _SCORE_KEYS for name, value in _as_dict(observation.get(key)).items()}
        scores = {name: float(value) for name, value in scores.items() if _is_number(value)}
        # Some servers answer a session that they have lost with 200 and reward 0, and 0 is also a real reward.
        if reply.get("session_id") != session_id or reply.get("done") is not True or not scores:
            raise _BadReply("/step did not finish and grade the episode; the server may have lost the session")
        if not _is_number(reward := reply.get("reward")):
            raise _BadReply(f"/step gave the reward {reward!r}")
        scores.pop("total", None)
        return Score(float(reward), scores)

    def _reset(self, task_id: str, seed: int) -> tuple[str, str]:
        """A new episode's session, and its claim as the model sees it."""
        reply = self._request("POST", "/reset", {"task_id": task_id, "seed": seed})
        if not reply.get("session_id") or not _as_dict(reply.get("observation")):
            raise _BadReply("/reset gave no session_id or no observation")
        try:
            reading = observations.read(reply["observation"], task_id, self.fields)
        except ValueError as error:
            raise EnvironmentFailure(f"cannot make a prompt from {self.url}: {error}. Set --claim-fields") from error
        self.fields_shown |= reading.shown
        self.fields_left_out |= reading.left_out
        return reply["session_id"], reading.text

    def _request(self, method: str, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        try:
            response = self._http.request(method, path, json=body)
        except httpx.RequestError as error:
            raise _BadReply(f"{path}: {type(error).__name__}: {error}") from error
        problem = f"{path} answered {response.status_code}: {response.text[:300]}"
        if response.is_server_error or response.status_code in _LOST_OR_BUSY:
            raise _BadReply(problem)
        if not response.is_success:
            raise EnvironmentFailure(f"the environment at {self.url} refused a request: {problem}")
        try:
            return _as_dict(response.json())
        except ValueError as error:
            raise _BadReply(f"{problem}, which is not JSON") from error

    def _retry(self, attempt: Callable[[], T], purpose: str) -> T:
        for number in range(self._attempts - 1):
            try:
                return attempt()
            except _BadReply as error:
                logger.warning("Trying again to %s, after %s", purpose, error)
                time.sleep(self._pause * 2**number)
        try:
            return attempt()
        except _BadReply as error:
            raise EnvironmentFailure(
                f"the environment at {self.url} failed to {purpose} in {self._attempts} attempts; the last: {error}"
            ) from error


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
