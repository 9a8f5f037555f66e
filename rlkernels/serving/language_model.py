"""A causal language model that scores one completion at a time."""

from typing import Any

import torch
from torch import Tensor

from rlkernels._files.errors import InputError
from rlkernels.backends.vocab_interface import IGNORED_ID

_PROBE_TOKENS = 8


class LanguageModel:
    def __init__(self, model: Any, max_tokens: int) -> None:
        # Imported here, because a handler with `logits_fn` needs no Transformers.
        from rlkernels.models.api import score_outputs

        self._model, self._score_outputs = model, score_outputs
        embedding = model.get_input_embeddings()
        size = getattr(embedding, "num_embeddings", None) or model.config.get_text_config().vocab_size
        with torch.inference_mode():
            # From the middle of the vocabulary, since special tokens sit at its ends.
            ids = torch.linspace(size // 8, size * 3 // 4, min(_PROBE_TOKENS, max_tokens)).long().to(model.device)
            logits = model(input_ids=ids[None], use_cache=False).logits
            if not logits.logsumexp(-1).isfinite().all():
                name = type(model).__name__
                raise InputError(
                    f"{name} gives logits that are not finite in {model.dtype}; check the weights and dtype"
                )
            self.vocab_size = min(logits.shape[-1], size)
            self.score([0], [0], 1.0)  # the head is measured now, and not in the first request

    def score(self, prompt_ids: list[int], completion_ids: list[int], temperature: float) -> tuple[Tensor, Tensor]:
        """The log-probs and entropies of the completion's tokens."""
        first = len(prompt_ids) - 1
        rows = (prompt_ids + completion_ids)[:-1], [IGNORED_ID] * first + completion_ids
        ids, targets = torch.tensor(rows, device=self._model.device)[:, None]
        scores = self._score_outputs(self._model, {"input_ids": ids}, targets, temperature=temperature, entropy=True)
        assert scores.entropy is not None
        return scores.logprobs[0, first:], scores.entropy[0, first:]
