"""Describes everything that users may rely on. `python -m tests.release.public_api` writes it to public_api.txt."""

import argparse
import dataclasses
import importlib
import inspect
import re
from abc import ABC
from pathlib import Path
from unittest import mock

import torch

import rlkernels as rk
from rlkernels import cli
from rlkernels.serving.server import make_server

SNAPSHOT = Path(__file__).with_suffix(".txt")
MODULES = (
    "",
    ".diagnostics",
    ".serving",
    ".integrations.tinker",
    ".integrations.transformers",
    ".integrations.trl",
    ".integrations.verl",
)


def is_ours(kind):
    return kind.__module__.startswith("rlkernels")


def signature(function, hidden=()):
    """Names, kinds and defaults. Annotations print differently in each Python."""
    parameters = inspect.signature(function).parameters.values()
    shown = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", *hidden)]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(shown)))


def describe_class(name, kind):
    """What a host's base class brings is the host's to pin."""
    foreign = [base for base in kind.__mro__ if not is_ours(base) and base not in (object, ABC)]
    inherited = {member for base in foreign for member in dir(base)}
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    host_fields = [field for base in foreign for field in getattr(base, "__dataclass_fields__", ())]
    constructor = ""
    if any({"__init__", "__new__"} & vars(base).keys() for base in kind.__mro__ if is_ours(base)):
        constructor = signature(kind, hidden=[*host_fields, *(field for field in fields if field.startswith("_"))])
    yield f"class {name}{constructor}" + (f" extends {foreign[0].__name__}" if foreign else "")

    for member in sorted(set(dir(kind)) - inherited - {*fields, *getattr(kind, "_fields", ())}):
        if not member.startswith("_") or member == "__call__":
            value = getattr(kind, member)
            yield f"    {member}{signature(value) if callable(value) else ''}"


def describe_module(module):
    for name in sorted(module.__all__):
        value = getattr(module, name)
        yield from describe_class(name, value) if inspect.isclass(value) else [f"def {name}{signature(value)}"]


def describe_statistics():
    x = torch.zeros(1)
    loss = rk.policy_loss(x, x, x, objective=rk.PPO(), ref_logprobs=x, kl_penalty=rk.KLPenalty(0.1))
    for stats in (loss.stats, rk.drift_stats(x, x, x)):
        yield f"{type(stats).__name__}.to_dict()"
        yield from (f"    {key}" for key in sorted(stats.to_dict()))


def describe_commands():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        try:
            cli.main([])
        except SystemExit:
            parser = parse.call_args.args[0]
    (commands,) = (action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    for name, command in sorted(commands.items()):
        yield f"rlkernels {name}"
        for action in command._actions[1:]:  # after --help
            details = {"nargs": action.nargs, "choices": action.choices, "default": action.default}
            words = [f"{key}={value}" for key, value in details.items() if value is not None]
            yield "    " + " ".join([*(action.option_strings or [action.metavar or action.dest]), *words])


def describe_routes():
    for route in make_server(dict, max_body_bytes=1, queue_size=1).config.app.routes:
        yield f"{' '.join(sorted(route.methods))} {route.path}"


def describe():
    modules = [importlib.import_module(f"rlkernels{name}") for name in MODULES]
    sections = {module.__name__: describe_module(module) for module in modules}
    sections |= {"Statistics": describe_statistics(), "Commands": describe_commands(), "Routes": describe_routes()}
    return "\n".join(f"# {title}\n" + "".join(f"{line}\n" for line in lines) for title, lines in sections.items())


if __name__ == "__main__":
    SNAPSHOT.write_text(describe(), encoding="utf-8")
