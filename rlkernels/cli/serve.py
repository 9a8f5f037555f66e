"""Serve a classifier (Verify) or a causal language model (Score) over HTTP.

There is no authentication and no TLS. POST / answers requests one at a time,
in order of arrival, and skips a request whose client has left. A query string
is read as more "parameters". GET /health answers even while the model is busy,
with {"status": "ok", "busy": ..., "queued": ...}.

  400  The request is bad.
  408  The body did not arrive within --client-timeout.
  413  The body is larger than --max-body-bytes.
  500  The model failed. The traceback is in the server's log.
  503  The server is shutting down, or it is full and sets Retry-After. It is
       full when --queue-size requests are waiting, or when unfinished uploads
       hold as many bytes as a full queue could.

A client that takes longer than --client-timeout to send its headers or to read
its reply is disconnected. Time spent waiting for the model does not count. On
SIGTERM or Ctrl-C, the server gives open requests 5 seconds to finish, answers
the rest with 503, and exits.

In Python, help("rlkernels.serving.EndpointHandler") describes the requests.
"""

import argparse
import math
import os
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from rlkernels._files.errors import InputError, printable
from rlkernels._files.extras import require
from rlkernels.audit.user_code import blamed_on, load_functions
from rlkernels.serving import EndpointHandler
from rlkernels.serving.checkpoint import DEFAULT_MAX_TOKENS, DTYPES
from rlkernels.serving.request import DEFAULT_CLIENT_TIMEOUT, DEFAULT_MAX_ITEMS, DEFAULT_MAX_REQUEST_TOKENS

_HANDLER_OPTIONS = ("device", "dtype", "max_tokens", "max_items", "max_request_tokens", "calibration", "canary")
_SERVER_COUNTS = {
    "--queue-size": (32, "the most requests that may wait for the model"),
    "--max-body-bytes": (4 * 2**20, "the largest size of a request's body, in bytes"),
}
_MODEL_COUNTS = {
    "--max-tokens": "the most tokens that the model may read at once "
    f"(default: {DEFAULT_MAX_TOKENS:,}, or the model's own limit if that is lower)",
    "--max-items": f"the most completions that one request may list for scoring (default: {DEFAULT_MAX_ITEMS})",
    "--max-request-tokens": "the most tokens in all the prompts and completions of one request "
    f"(default: {DEFAULT_MAX_REQUEST_TOKENS:,}, or --max-tokens if that is higher)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model's folder, or its name on the Hugging Face Hub")
    server = parser.add_argument_group("the server")
    server.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on. Whoever can reach it can use the model (default: %(default)s)",
    )
    server.add_argument(
        "--port", type=int, default=8000, help="the port to listen on, or 0 for any free one (default: %(default)s)"
    )
    for flag, (default, text) in _SERVER_COUNTS.items():
        server.add_argument(flag, type=int, default=default, metavar="N", help=f"{text} (default: {default})")
    server.add_argument(
        "--client-timeout",
        type=float,
        default=DEFAULT_CLIENT_TIMEOUT,
        metavar="SECONDS",
        help="how long a client may take to send its headers, to send its body, or to read its reply "
        "(default: %(default)s)",
    )
    model = parser.add_argument_group("the model")
    model.add_argument(
        "--device", help="where the model runs, such as cpu or cuda:1 (default: the GPU, if there is one)"
    )
    model.add_argument(
        "--dtype",
        choices=list(DTYPES),
        help="the model's precision (default: the checkpoint's on a GPU, and float32 on a CPU)",
    )
    for flag, text in _MODEL_COUNTS.items():
        model.add_argument(flag, type=int, metavar="N", help=text)
    model.add_argument(
        "--calibration",
        type=Path,
        metavar="FILE",
        help="a classifier's file from `rlkernels calibrate` (default: MODEL's calibration.json, if any)",
    )
    model.add_argument(
        "--canary",
        type=Path,
        metavar="FILE",
        help="saved answers that the model must reproduce before it serves (default: MODEL's canary.json, if any)",
    )
    model.add_argument(
        "--handler", type=Path, metavar="FILE", help="serve with the EndpointHandler class of this Python file"
    )


def run(arguments: argparse.Namespace) -> int:
    _check_limits(arguments)
    with suppress(KeyboardInterrupt):
        _serve(arguments)
    return 0


def _check_limits(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.port < 2**16:
        raise InputError(f"--port must be from 0 to 65535; got {arguments.port}")
    if arguments.queue_size < 0:
        raise InputError(f"--queue-size must be 0 or more; got {arguments.queue_size}")
    if arguments.max_body_bytes < 1:
        raise InputError(f"--max-body-bytes must be 1 or more; got {arguments.max_body_bytes}")
    if not 0 < arguments.client_timeout < math.inf:
        raise InputError(f"--client-timeout must be a number of seconds above 0; got {arguments.client_timeout:g}")


def _serve(arguments: argparse.Namespace) -> None:
    require("starlette")
    require("uvicorn")
    from rlkernels.serving.server import bind, make_server, model_is_running

    with ExitStack() as stack:
        try:
            listener = stack.enter_context(bind(arguments.host, arguments.port))
        except OSError as error:
            raise InputError(f"cannot listen on {arguments.host}, port {arguments.port}: {error.strerror}") from None
        handler = _load_handler(arguments, stack)
        server = make_server(
            handler,
            max_body_bytes=arguments.max_body_bytes,
            queue_size=arguments.queue_size,
            client_timeout=arguments.client_timeout,
        )
        listener.listen()
        print(f"Serving {printable(arguments.model)} at {_url(listener)}", flush=True)
        with suppress(KeyboardInterrupt):
            server.run([listener])
        if model_is_running(server):  # Python would wait at exit for an answer that nobody will get
            sys.stdout.flush()
            os._exit(0)


def _load_handler(arguments: argparse.Namespace, stack: ExitStack) -> Callable[[Any], Any]:
    options = {name: value for name in _HANDLER_OPTIONS if (value := getattr(arguments, name)) is not None}
    if arguments.handler is None:
        return EndpointHandler(arguments.model, **options)
    own_class = stack.enter_context(load_functions(arguments.handler, ["EndpointHandler"]))["EndpointHandler"]
    with blamed_on(arguments.handler, "the handler did not start"):
        return own_class(arguments.model, **options)


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"
