"""What the model may read of an observation. A server also puts its bookkeeping there, and that can be the answer."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from answers import DECISIONS

# Where the servers that we know keep the words of a claim. Their ids, budgets and lists of actions differ by task.
PROSE = ("claim", "incident.description", "documents.content")
_BOOKKEEPING = ("reward", "reward_breakdown", "rubric_reward", "rubric_components", "done", "metadata", "message")


class Reading(NamedTuple):
    text: str
    shown: set[str]
    left_out: set[str]


def read(observation: dict[str, Any], task_id: str, fields: Sequence[str] = ()) -> Reading:
    """The `fields`, or else the `PROSE`. An observation with no prose is shown without its ids and bookkeeping."""
    leaves = list(_leaves(observation))
    paths = {path for path, _ in leaves}
    labelled = {path for path, value in leaves if any(label in value for label in (task_id, *DECISIONS))}
    if fields:
        shown = {path for path in paths if _is_under(path, fields)}
    elif not (shown := paths & set(PROSE)):
        shown = {path for path in paths - labelled if not _is_under(path, _BOOKKEEPING) and not _is_id(path)}
    if leaks := shown & labelled:
        raise ValueError(f"{', '.join(sorted(leaks))} names the task or a decision, which gives the answer away")
    if not shown:
        raise ValueError(f"nothing is left to show of the fields {', '.join(sorted(paths))}")
    text = " ".join(value if path in PROSE else f"{path}: {value}" for path, value in leaves if path in shown)
    return Reading(text, shown, paths - shown)


def missing(fields: Sequence[str], shown: set[str]) -> list[str]:
    return [field for field in fields if not any(_is_under(path, [field]) for path in shown)]


def outline(left_out: set[str], shown: set[str]) -> list[str]:
    """Names each field that was left out whole, in place of all its parts."""

    def widest(path: str) -> str:
        parts = path.split(".")
        parents = [".".join(parts[:depth]) for depth in range(1, len(parts))]
        return [*missing(parents, shown), path][0]

    return sorted(set(map(widest, left_out)))


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Each value with its dotted path. The items of a list share the list's path."""
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _leaves(part, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for part in value:
            yield from _leaves(part, path)
    elif value is not None:
        yield path, str(value)


def _is_under(path: str, fields: Sequence[str]) -> bool:
    return any(f"{path}.".startswith(f"{field}.") for field in fields)


def _is_id(path: str) -> bool:
    return path.endswith(("_id", ".id")) or path == "id"
