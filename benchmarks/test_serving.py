"""One Score request, beside a plain handler that takes the same scores from the model's full logits."""

import pytest
import torch

from benchmarks.harness.contest import Case, floor, ours, rival
from benchmarks.harness.machine import DEVICE, ON_GPU
from benchmarks.model import model_folder

N_TOKENS = 2048


class PlainHandler:
    """Spared what is easy to spare: no cache, no logits of the prompt, and the entropy's product in place."""

    def __init__(self, folder):
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(DEVICE)

    @torch.inference_mode()
    def __call__(self, request):
        ids, n_scored = self._ids(request), len(request["completion_ids"])
        logprobs = self.model(ids[:, :-1], use_cache=False, logits_to_keep=n_scored).logits[0].log_softmax(-1)
        picked = logprobs.gather(1, ids[0, -n_scored:, None])[:, 0]
        return {"logprobs": picked.tolist(), "entropy": (-logprobs.exp().mul_(logprobs).sum(1)).tolist()}

    @torch.inference_mode()
    def backbone(self, request):
        self.model.base_model(self._ids(request)[:, :-1], use_cache=False)

    @staticmethod
    def _ids(request):
        return torch.tensor([request["prompt_ids"] + request["completion_ids"]], device=DEVICE)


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
    contenders = [
        ours(EndpointHandler(folder, device=DEVICE, dtype=torch.float32)),
        rival("full logits", plain),
        floor("floor: the backbone", plain.backbone),
    ]
    options = {"small_inputs": (short,), "seconds": 2 if ON_GPU else 16, "fresh_memory": True}
    bench("serving/score", Case(f"Serving, {n_tokens:,} tokens", (request,), contenders, check, **options))
