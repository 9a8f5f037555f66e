"""A request's limits, and the error that a client gets. Its fields are in schemas.py."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

DEFAULT_CLIENT_TIMEOUT = 30
DEFAULT_MAX_ITEMS = 256
DEFAULT_MAX_REQUEST_TOKENS = 131_072
# Prose has about 4. Characters are counted first, because tokenising a huge text takes seconds and gigabytes.
_CHARACTERS_PER_TOKEN, _LEAST_CHARACTERS = 16, 65_536


class BadRequest(ValueError):
    """A request that the client must correct. The handler answers it with `{"error": message}`."""


@dataclass(frozen=True)
class TokenLimit:
    tokens: int

    def check(self, names: str, n_tokens: int) -> None:
        if n_tokens > self.tokens:
            raise BadRequest(f"{names} have {n_tokens:,} tokens together; the limit is {self.tokens:,}")

    def check_texts(self, names: str, texts: Iterable[str | None]) -> None:
        limit = max(_CHARACTERS_PER_TOKEN * self.tokens, _LEAST_CHARACTERS)
        if (length := sum(len(text) for text in texts if text)) > limit:
            raise BadRequest(
                f"{names} have {length:,} characters together; the limit is {limit:,}, and {self.tokens:,} tokens"
            )


def parse_json(name: str, text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise BadRequest(f"{name} is nested too deeply") from None
    except ValueError as error:
        raise BadRequest(f"{name} is not valid JSON: {error}") from None
