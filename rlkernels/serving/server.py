"""Serves a handler over HTTP. The model runs on one thread of its own, so the event loop always answers."""

import asyncio
import json
import logging
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from rlkernels.serving.fields import BadRequest, parse_json

_CLIENT_GONE = 499
_log = logging.getLogger(__name__)


def bind(host: str, port: int) -> socket.socket:
    """Not yet listening: a taken port is found before the model loads, and no client waits on it meanwhile."""
    family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError:
        listener.close()
        raise
    return listener


def make_server(handler: Callable[[Any], Any], *, max_body_bytes: int, queue_size: int) -> uvicorn.Server:
    service = _Service(handler, max_body_bytes, queue_size)
    routes = [Route("/", service.predict, methods=["POST"]), Route("/health", service.health)]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none"))


class _Service:
    def __init__(self, handler: Callable[[Any], Any], max_body_bytes: int, queue_size: int) -> None:
        self._handler, self._max_body_bytes, self._queue_size = handler, max_body_bytes, queue_size
        self._worker = ThreadPoolExecutor(1, "rlkernels-model", torch.set_num_threads, (torch.get_num_threads(),))
        self._turn = asyncio.Lock()
        self._admitted = 0  # the request that runs and those that wait; only the event loop touches it

    async def health(self, _: Request) -> Response:
        return _json({"status": "ok", "busy": self._admitted > 0, "queued": max(self._admitted - 1, 0)})

    async def predict(self, request: Request) -> Response:
        try:
            body = await self._read_body(request)
        except ClientDisconnect:
            return Response(status_code=_CLIENT_GONE)
        # Only a complete request takes a place, or stalled uploads could fill the queue.
        if self._admitted > self._queue_size:
            raise HTTPException(503, "the queue is full; try again", {"Retry-After": "1"})
        self._admitted += 1
        try:
            async with self._turn:
                if await request.is_disconnected():
                    return Response(status_code=_CLIENT_GONE)
                return await asyncio.get_running_loop().run_in_executor(self._worker, self._answer, body)
        finally:
            self._admitted -= 1

    async def _read_body(self, request: Request) -> bytes:
        too_large = HTTPException(413, f"the body is larger than the limit of {self._max_body_bytes:,} bytes")
        if int(request.headers.get("content-length", 0)) > self._max_body_bytes:
            raise too_large
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self._max_body_bytes:
                raise too_large
        return bytes(body)

    def _answer(self, body: bytes) -> Response:
        try:
            reply = self._handler(parse_json("the body", body))
            return _json(reply, 400 if isinstance(reply, dict) and "error" in reply else 200)
        except BadRequest as error:
            return _json({"error": str(error)}, 400)
        except Exception as error:
            _log.exception("the handler failed")
            return _json({"error": f"the handler failed with {type(error).__name__}; see the server's log"}, 500)


async def _refusal(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = _json({"error": error.detail}, error.status_code)
    response.headers.update(error.headers or {})
    return response


def _json(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content, allow_nan=False, separators=(",", ":")), status, media_type="application/json")
