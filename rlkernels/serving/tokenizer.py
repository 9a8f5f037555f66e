"""Tokenises a client's text: never truncated, and never read as a special token."""

import re
from itertools import takewhile
from pathlib import Path
from typing import Any

from rlkernels._files.extras import require
from rlkernels.serving import checkpoint

_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")
_SETTINGS_FILES = ("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json")
_ANCHOR = "\ue000"  # a private-use character, which no vocabulary merges with what follows it
_UNLIMITED = 10**9  # Transformers reports a tokenizer without a limit as a huge number


class TextTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.limit = int(tokenizer.model_max_length) if tokenizer.model_max_length < _UNLIMITED else None
        self.separates_pairs = tokenizer.num_special_tokens_to_add(pair=True) > tokenizer.num_special_tokens_to_add()
        self._break_up_special_pieces()
        self._start, self._added = self._start_marker(), tuple(tokenizer.get_added_vocab())
        self.special_texts = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._space_stays = tokenizer.decode(self._ids("a")) == " a"
        model = tokenizer.backend_tokenizer.model if tokenizer.is_fast else None
        self._mid_word_mark = getattr(model, "continuing_subword_prefix", None)

    @classmethod
    def find(cls, folder: Path) -> "TextTokenizer | None":
        """Looks for the files first, because without them Transformers 5 makes up an empty tokenizer."""
        if not (names := [path.name for pattern in _VOCABULARY_FILES for path in folder.glob(pattern)]):
            return None
        loader = require("transformers").AutoTokenizer
        with checkpoint.loading(folder, [*names, *_SETTINGS_FILES]):
            return cls(loader.from_pretrained(folder, trust_remote_code=False))

    def encode(self, *texts: str, framed: bool = True) -> dict[str, Any]:
        """The model's inputs for one text or a pair. `framed` adds the model's own start and end tokens."""
        options = {"split_special_tokens": True, "truncation": False, "padding": False, "verbose": False}
        return dict(self._tokenizer(*texts, add_special_tokens=framed, **options))

    def prompt_ids(self, prompt: str) -> list[int] | None:
        """The start marker and the prompt, with no end token. None if the tokenizer cannot spell it."""
        # SentencePiece opens every text with a space that its decoder takes off again. Another added space is false.
        ids = self._ids_mid_text(prompt) if self._space_stays else self._ids(prompt)
        return None if ids is None or self._tokenizer.unk_token_id in ids else self._start + ids

    def completion_ids(self, completion: str, prompt: str | None) -> list[int] | None:
        """Tokens that spell `completion` where the prompt ends, or None.

        Tokenised alone, it may gain a space. Tokenised with the prompt, its first characters may merge into the
        prompt's last token. So each way is checked against the spelling of the whole text.
        """
        # After an added token a tokenizer starts afresh, and so may add its space there too.
        before = prompt if prompt and not prompt.endswith(self._added) else _ANCHOR
        start, whole = self._ids(before), self._ids(before + completion)
        head, spelling = self._spell(start), self._spell(whole)
        for way in (
            lambda: self._ids(completion),
            lambda: whole[len(start) :],
            lambda: self._ids_mid_text(completion),
        ):
            if (ids := way()) is not None and head + self._spell(ids) == spelling:
                return None if self._tokenizer.unk_token_id in ids else ids
        return None

    def _ids(self, text: str) -> list[int]:
        return self.encode(text, framed=False)["input_ids"]

    def _ids_mid_text(self, text: str) -> list[int] | None:
        start, whole = self._ids(_ANCHOR), self._ids(_ANCHOR + text)
        return whole[len(start) :] if whole[: len(start)] == start else None

    def _spell(self, ids: list[int]) -> str:
        """In the vocabulary's own alphabet, since a decoder tidies away the very spaces that are in question."""
        pieces = self._tokenizer.convert_ids_to_tokens(ids)
        if mark := self._mid_word_mark:  # WordPiece marks the pieces that no space precedes
            pieces = [piece.removeprefix(mark) if piece.startswith(mark) else " " + piece for piece in pieces]
        return "".join(pieces)

    def _start_marker(self) -> list[int]:
        """What the tokenizer puts before a text: its start token or, as in GLM, a marker that stands in for one."""
        framed = self._tokenizer("a", return_special_tokens_mask=True, verbose=False)
        added = framed["input_ids"][: len(list(takewhile(bool, framed["special_tokens_mask"])))]
        return [self._tokenizer.bos_token_id] if self._tokenizer.bos_token_id in added else added

    def _break_up_special_pieces(self) -> None:
        """A Unigram vocabulary (XLM-R, T5) has `</s>` as an ordinary piece too, which `split_special_tokens` leaves.
        Ending the word after the first character of such a text keeps the piece from matching."""
        if not self._tokenizer.is_fast:
            return
        backend = self._tokenizer.backend_tokenizer
        patterns = [
            f"{re.escape(token.content[0])}(?={re.escape(token.content[1:])})"
            for token_id, token in backend.get_added_tokens_decoder().items()
            if token.special and token_id in self._ids(token.content)
        ]
        if patterns:
            tokenizers = require("tokenizers")
            split = tokenizers.pre_tokenizers.Split(tokenizers.Regex("|".join(patterns)), "merged_with_previous")
            steps = [split] if backend.pre_tokenizer is None else [backend.pre_tokenizer, split]
            backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
