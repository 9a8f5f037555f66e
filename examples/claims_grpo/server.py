"""A reward environment of seeded insurance claims. An episode is one claim and one decision.

`python server.py --port 8000` serves it on loopback; `train.py` starts its own.
"""

import argparse
import random
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

import uvicorn
from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

LOSSES = ("Fire", "Flood", "Theft", "Storm", "Crash", "Injury")
DOCUMENTS = ("Invoice", "Receipt", "Report", "Photo")
# For each task: the right decision, and the findings that call for it. A claim has two of them.
TASKS = {
    "clean_claim": ("approve_claim", ("valid", "genuine", "verified", "complete")),
    "contradictory_claim": ("deny_claim", ("forged", "false", "altered", "contradictory")),
    "distribution_shift_claim": ("escalate_to_human", ("unfamiliar", "foreign", "novel", "unusual")),
}
# For each confidence: the reward of a right and of a wrong decision, and the probability that it stands for.
STAKES = {"HIGH": (1.0, -0.8, 0.9), "MED": (0.6, -0.2, 0.5), "LOW": (0.1, 0.0, 0.1)}
MAX_OPEN_EPISODES = 10_000


class Reset(BaseModel):
    task_id: str
    seed: int


class Parameters(BaseModel):
    reason: str = ""


class Action(BaseModel):
    action_type: Literal["approve_claim", "deny_claim", "escalate_to_human"]
    confidence: Literal["HIGH", "MED", "LOW"]
    parameters: Parameters = Parameters()
    reasoning: str = ""


class Step(BaseModel):
    session_id: str
    action: Action


class Episode(NamedTuple):
    claim: str
    decision: str
    evidence: set[str]


def draw_episode(task_id: str, seed: int) -> Episode:
    rng = random.Random(f"{task_id}/{seed}")
    decision, findings = TASKS[task_id]
    found = rng.sample(findings, 2)
    claim = f"{rng.choice(LOSSES)}, ${rng.randint(1, 9)}k. {rng.choice(DOCUMENTS)} {' and '.join(found)}."
    return Episode(claim, decision, set(found))


def grade(episode: Episode, action: Action) -> tuple[float, dict[str, float]]:
    """The reward, and components between 0 and 1 that are only reported."""
    right = action.action_type == episode.decision
    if_right, if_wrong, probability = STAKES[action.confidence]
    cited = set(re.findall(r"\w+", (action.parameters.reason or action.reasoning).lower()))
    return if_right if right else if_wrong, {
        "decision_accuracy": float(right),
        "calibration": 1 - (probability - right) ** 2,
        "evidence_quality": len(cited & episode.evidence) / len(episode.evidence),
    }


def make_app() -> Starlette:
    episodes: dict[str, Episode] = {}

    async def health(request: Request) -> JSONResponse:
        return JSONResponse({"status": "healthy"})

    async def reset(request: Request) -> JSONResponse:
        body = Reset.model_validate_json(await request.body())
        if body.task_id not in TASKS:
            return JSONResponse({"detail": f"task_id must be one of {', '.join(TASKS)}"}, 422)
        if len(episodes) >= MAX_OPEN_EPISODES:
            del episodes[next(iter(episodes))]
        session_id = uuid.uuid4().hex
        episodes[session_id] = episode = draw_episode(body.task_id, body.seed)
        return JSONResponse({"session_id": session_id, "observation": {"claim": episode.claim}, "done": False})

    async def step(request: Request) -> JSONResponse:
        body = Step.model_validate_json(await request.body())
        if (episode := episodes.pop(body.session_id, None)) is None:
            return JSONResponse({"detail": "session_id is unknown, or its episode is over"}, 404)
        reward, components = grade(episode, body.action)
        observation = {"claim": episode.claim, "reward_breakdown": {"total": reward}, "rubric_components": components}
        return JSONResponse({"session_id": body.session_id, "observation": observation, "reward": reward, "done": True})

    async def reject(request: Request, error: Exception) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 422)

    routes = [
        Route("/health", health),
        Route("/reset", reset, methods=["POST"]),
        Route("/step", step, methods=["POST"]),
    ]
    return Starlette(routes=routes, exception_handlers={ValidationError: reject})


@contextmanager
def serve(port: int = 0, app: Starlette | None = None) -> Iterator[str]:
    """Yields the URL; port 0 takes a free one. The server is a thread, so it cannot outlive a killed trainer."""
    server = uvicorn.Server(uvicorn.Config(app or make_app(), host="127.0.0.1", port=port, log_level="warning"))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise OSError(f"cannot serve on port {port}")
            time.sleep(0.01)
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    with serve(parser.parse_args().port) as url:
        print(url, flush=True)
        threading.Event().wait()
