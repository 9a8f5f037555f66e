"""Unwraps a request and checks its fields. Every complaint names the field."""

import json
import reprlib
from collections.abc import Collection
from typing import Any

# Far from float32's limit, so that no product in the loss overflows.
_LARGEST_NUMBER = 1e30
_KINDS = {type(None): "null", bool: "a boolean", str: "a string", list: "a list", dict: "an object"}


class BadRequest(ValueError):
    """A request that the client must correct. The handler answers it with `{"error": message}`."""


def parse_json(name: str, text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise BadRequest(f"{name} is nested too deeply") from None
    except ValueError as error:
        raise BadRequest(f"{name} is not valid JSON: {error}") from None


def unwrap(request: object) -> Any:
    """The inputs, which come bare or under `inputs`, as they are or as a JSON string."""
    if isinstance(request, str | bytes):
        request = parse_json("the request", request)
    if not isinstance(request, dict) or "inputs" not in request:
        return request
    for key, value in request.items():
        # Hugging Face's clients send an empty `parameters` of their own accord.
        if key != "inputs" and not (key == "parameters" and value in (None, {})):
            raise BadRequest(f"{reprlib.repr(key)} is not read beside inputs; every field goes inside it")
    inputs = request["inputs"]
    return parse_json("inputs", inputs) if isinstance(inputs, str) else inputs


def check_length(names: str, n_tokens: int, limit: int) -> None:
    if n_tokens > limit:
        raise BadRequest(f"{names} have {n_tokens:,} tokens together; the limit is {limit:,}")


class Fields:
    """One JSON object of a request. A field that is null counts as absent."""

    def __init__(self, values: object, known: Collection[str], name: str = "") -> None:
        self._prefix = f"{name}." if name else ""
        listed = ", ".join(known)
        if not isinstance(values, dict):
            raise BadRequest(f"{name or 'inputs'} must be an object with the fields {listed}; got {_kind(values)}")
        for key in values:
            if key not in known:
                raise BadRequest(f"{name or 'inputs'} has the unknown field {reprlib.repr(key)}; it takes {listed}")
        self.values = {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def name(self, key: str) -> str:
        return self._prefix + key

    def error(self, key: str, complaint: str) -> BadRequest:
        return BadRequest(f"{self.name(key)} {complaint}")

    def text(self, key: str) -> str:
        text = self._required(key, str)
        if not text.strip():
            raise self.error(key, "is blank")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise self.error(key, f"has half a surrogate pair at character {error.start}") from None
        return text

    def token_ids(self, key: str, vocab_size: int) -> list[int]:
        ids = self._required(key, list)
        if not ids:
            raise self.error(key, "is empty")
        for index, value in enumerate(ids):
            if type(value) is not int or not 0 <= value < vocab_size:
                raise self.error(f"{key}[{index}]", f"must be a token id, 0 to {vocab_size - 1}; got {_kind(value)}")
        return ids

    def number(self, key: str, least: float = -_LARGEST_NUMBER, most: float = _LARGEST_NUMBER) -> float:
        return self._number(key, self.values.get(key), least, most)

    def per_token(self, key: str, n_tokens: int, most: float = _LARGEST_NUMBER) -> list[float]:
        values = self._required(key, list)
        if len(values) != n_tokens:
            raise self.error(key, f"has length {len(values):,}, but the completion has length {n_tokens:,}")
        return [self._number(f"{key}[{index}]", value, -_LARGEST_NUMBER, most) for index, value in enumerate(values)]

    def _number(self, key: str, value: object, least: float, most: float) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
            raise self.error(key, f"must be a number from {least:g} to {most:g}; got {_kind(value)}")
        return float(value)

    def _required(self, key: str, kind: type) -> Any:
        if key not in self:
            raise self.error(key, "is missing")
        if not isinstance(self.values[key], kind):
            raise self.error(key, f"must be {_KINDS[kind]}; got {_kind(self.values[key])}")
        return self.values[key]


def _kind(value: object) -> str:
    """Quotes numbers only: anything else may be huge."""
    if type(value) in (int, float):
        return reprlib.repr(value)
    return _KINDS.get(type(value), type(value).__name__)
