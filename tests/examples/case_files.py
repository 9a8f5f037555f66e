"""A server with the traits of the public one: few claims, nested observations, and the answer in its bookkeeping."""

import server
from answers import DECISIONS
from client import TASKS
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

RIGHT = 0.75
STORIES = {
    "clean_claim": "Hail cracked two panes of the greenhouse.",
    "contradictory_claim": "A bicycle was taken from a locked shed in May.",
    "distribution_shift_claim": "A delivery drone struck the weather vane.",
}


def observe(task, seed):
    rank = TASKS.index(task)
    return {
        "task_id": task,
        "claim_id": f"{task[:4].upper()}-7",
        "message": f"Opened a {task}.",
        "max_steps": 5 + rank,
        "available_actions": DECISIONS[: rank + 1],
        "metadata": {"variant": seed % 5},
        "incident": {"town": "Leeds", "description": STORIES[task]},
        "documents": [
            {"doc_id": f"{rank}a", "content": f"The bill is for {200 + rank * (seed % 5)} pounds."},
            {"doc_id": f"{rank}b", "content": "The owner signed the form.", "metadata": {"pages": 2}},
        ],
        "reward_breakdown": {"decision_accuracy": 0.0, "total": 0.0},
    }


async def health(request):
    return JSONResponse({"status": "healthy"})


async def reset(request):
    body = await request.json()
    return JSONResponse({"session_id": body["task_id"], "observation": observe(body["task_id"], body["seed"])})


async def step(request):
    body = await request.json()
    right = body["action"]["action_type"] == DECISIONS[TASKS.index(body["session_id"])]
    observation = {"reward_breakdown": {"decision_accuracy": float(right)}}
    return JSONResponse(
        {"session_id": body["session_id"], "observation": observation, "reward": RIGHT * right, "done": True}
    )


def serve():
    routes = [Route(f"/{handler.__name__}", handler, methods=["GET", "POST"]) for handler in (health, reset, step)]
    return server.serve(app=Starlette(routes=routes))
