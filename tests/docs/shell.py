"""Runs the commands of shell blocks, most of them in this process, since a new one takes seconds to import torch."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import threading
import time
import tomllib
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest

from rlkernels import backends
from rlkernels.cli import main
from rlkernels.serving import server
from tests.docs.pages import ROOT

DOCUMENTED_URL = "http://127.0.0.1:8000/"
PATIENCE = 300
# Later options win, so these cut any run of the training example short. With fewer format steps no answer would parse.
BRIEF_TRAINING = ["--smoke", "--steps", "2", "--format-steps", "80", "--eval-claims", "3"]


def commands(text):
    """The words of each command. A backslash or an open quote continues a line."""
    pending = ""
    for line in text.replace("\\\n", " ").splitlines(keepends=True):
        pending += line
        with suppress(ValueError):
            words, pending = shlex.split(pending, comments=True), ""
            if words:
                yield words
    assert not pending, f"a quote is not closed: {pending}"


def run_block(text, brief):
    with ExitStack() as servers:
        shell = _Shell(servers, brief)
        for words in commands(text):
            settings = {}
            while re.match(r"[A-Z_]+=", words[0]):
                settings.update([words.pop(0).split("=", 1)])
            if words[:2] == ["python", "-m"]:
                del words[:2]
            program = getattr(shell, words[0].removeprefix(".venv/bin/"), None)
            assert callable(program), f"tests/docs/shell.py does not know how to run {words[0]}"
            with mock.patch.dict(os.environ, settings):
                program(*words[1:])


def run_process(*command, cwd=None, **settings):
    """As a user would run it: without the interpreter, which the suite turns on for itself."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": str(ROOT), **settings}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def check_make(*words):
    """Make's targets are the project's own checks, and take minutes each. This ties a page to them."""
    makefile = (ROOT / "Makefile").read_text()
    targets = " ".join(re.findall(r"^([\w -]+):(?!=)", makefile, re.MULTILINE)).split()
    for word in words:
        variable, is_setting, _ = word.partition("=")
        assert f"$({variable})" in makefile if is_setting else word in targets, f"the Makefile has no {word}"


class _Shell:
    """A method for each program that the pages use."""

    def __init__(self, servers, brief):
        self._servers, self._brief, self._url = servers, brief, None

    def make(self, *words):
        check_make(*words)

    def pip(self, action, *wanted):
        """`make test-install` installs for real. Whatever else a page asks for is installed for these tests."""
        assert action == "install"
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        tools = re.findall(r"^[\w-]+", (ROOT / "requirements-dev.txt").read_text(), re.MULTILINE)
        for requirement in wanted:
            if requirement.startswith("."):
                assert set(re.findall(r"\w+", requirement)) <= set(extras)
            else:
                assert requirement in tools

    def pytest(self, *arguments):
        """Benchmarks and long tests. The slow run checks that the options exist and select something."""
        paths = [word.partition("::")[0] for word in arguments if word.startswith(("tests", "benchmarks"))]
        assert all((ROOT / path).exists() for path in paths)
        if not self._brief:
            run_process(sys.executable, "-m", "pytest", "--collect-only", *arguments, cwd=ROOT)

    def rlkernels(self, *arguments):
        if arguments[0] == "serve":
            self._url = self._servers.enter_context(_serving(arguments))
            return
        # The suite turns on Triton's interpreter for itself. A reader's audit leaves it out, and is far quicker.
        with mock.patch.object(backends, "triton_is_interpreted", return_value=False):
            assert main(arguments) == 0

    def curl(self, url, *arguments):
        assert self._url and url.startswith(DOCUMENTED_URL), "curl may only call the server that its block started"
        if not shutil.which("curl"):
            pytest.skip("the rest of this page needs curl")
        run_process("curl", "--fail-with-body", "--noproxy", "*", url.replace(DOCUMENTED_URL, self._url), *arguments)

    def python(self, script, *arguments):
        script = Path(script).resolve()
        argv = [str(script), *arguments, *(BRIEF_TRAINING if self._brief and script.name == "train.py" else [])]
        with (
            mock.patch.multiple(sys, argv=argv, path=[str(script.parent), *sys.path]),
            pytest.raises(SystemExit) as end,
        ):
            runpy.run_path(str(script), run_name="__main__")
            sys.exit(0)
        assert end.value.code == 0

    def torchrun(self, *arguments):
        interface = "lo0" if sys.platform == "darwin" else "lo"
        launcher = "tests.integrations.trl.loopback_torchrun"
        run_process(sys.executable, "-m", launcher, *arguments, GLOO_SOCKET_IFNAME=interface, OMP_NUM_THREADS="1")


@contextmanager
def _serving(arguments):
    """`rlkernels serve` in a thread, on a free port in place of 8000. Yields its address."""
    made, make_server = [], server.make_server

    def remembered(*args, **options):
        made.append(make_server(*args, **options))
        return made[0]

    thread = threading.Thread(target=main, args=([*arguments, "--port", "0"],), daemon=True)
    with mock.patch.object(server, "make_server", remembered):
        thread.start()
        while not (made and made[0].started):
            assert thread.is_alive(), "the server did not start"
            time.sleep(0.01)
    try:
        yield "http://{}:{}/".format(*made[0].servers[0].sockets[0].getsockname())
    finally:
        made[0].should_exit = True
        thread.join(PATIENCE)
