"""One Score request, beside a plain handler that takes the same scores from the model's full logits.

The model is SmolLM2-135M-Instruct in float32, and an eighth of the request is the prompt. Both handlers give log-probs
and entropy, and run the same backbone and the same product of the head. Memory is the peak above the loaded model.
"""

import pytest
import torch

from benchmarks.harness.contest import Case, ours, rival
from benchmarks.harness.machine import DEVICE
from benchmarks.harness.section import Section
from benchmarks.model import model_folder

N_TOKENS = 2048
SCORE = f"Serving, {N_TOKENS:,} tokens"
SECTION = Section(
    "Serving",
    """
    This is one Score request to the 135M model, beside a plain handler that holds the full logits. The gain is mostly
    in memory.
    """,
    order=70,
    is_in_manual=False,
)


class PlainHandler:
    """Spared what is easy to spare: no cache, no logits of the prompt, and the entropy's product in place."""

    def __init__(self, folder):
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(DEVICE)

    @torch.inference_mode()
    def __call__(self, request):
        ids = torch.tensor([request["prompt_ids"] + request["completion_ids"]], device=DEVICE)
        n_scored = len(request["completion_ids"])
        logprobs = self.model(ids[:, :-1], use_cache=False, logits_to_keep=n_scored).logits[0].log_softmax(-1)
        picked = logprobs.gather(1, ids[0, -n_scored:, None])[:, 0]
        return {"logprobs": picked.tolist(), "entropy": (-logprobs.exp().mul_(logprobs).sum(1)).tolist()}


def make_request(n_tokens, vocab_size):
    ids = torch.randint(vocab_size, (n_tokens,), generator=torch.Generator().manual_seed(0)).tolist()
    return {"prompt_ids": ids[: n_tokens // 8], "completion_ids": ids[n_tokens // 8 :]}


def check(theirs, expected):
    for key in ("logprobs", "entropy"):
        assert theirs[key] == pytest.approx(expected[key], abs=1e-3), f"other {key}"


def test_score(bench, quick):
    folder, n_tokens = model_folder(), 16 if quick else N_TOKENS
    from rlkernels.serving import EndpointHandler

    plain = PlainHandler(folder)
    request, short = (make_request(length, plain.model.config.vocab_size) for length in (n_tokens, 16))
    contenders = [ours(EndpointHandler(folder, device=DEVICE, dtype=torch.float32)), rival("full logits", plain)]
    bench(SCORE, Case((request,), contenders, check, small_inputs=(short,), fresh_memory=True))
