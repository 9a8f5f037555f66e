"""The `rlkernels` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments) -> int`.

A subcommand's docstring is its `--help`. All but the first paragraph follows the options as it is, within 79 columns.
"""

import argparse
import sys
import textwrap
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

import rlkernels
from rlkernels._files.errors import InputError, printable
from rlkernels._files.extras import MissingExtra
from rlkernels.cli import audit, calibrate, drift, serve, trajectories

_COMMANDS: dict[str, ModuleType] = {
    "audit": audit,
    "calibrate": calibrate,
    "drift": drift,
    "serve": serve,
    "trajectories": trajectories,
}
_EXIT_BAD_INPUT = 2
_HELP_WIDTH = 79


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # it may quote a file's name


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="rlkernels", description="Fused kernels for RL on language models.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {rlkernels.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        summary, _, details = (command.__doc__ or "").partition("\n\n")
        subparser = subparsers.add_parser(
            name,
            help=summary,
            description=textwrap.fill(summary, _HELP_WIDTH),
            epilog=details,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    try:
        return _COMMANDS[arguments.command].run(arguments)
    except (InputError, MissingExtra, OSError) as error:
        print(f"rlkernels {arguments.command}: {printable(error)}", file=sys.stderr)
        return _EXIT_BAD_INPUT
