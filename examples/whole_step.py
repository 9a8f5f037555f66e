"""Times one training step on a group of rollouts with a long prompt, beside the loop that runs each by itself."""

import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

import rlkernels as rk
from rlkernels.integrations.transformers import model_policy_backward

VOCABULARY, PROMPT, ANSWER, GROUP, MAX_TOKENS = 1024, 512, 48, 8, 704


def main() -> None:
    torch.manual_seed(0)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    config = Qwen3Config(vocab_size=VOCABULARY, hidden_size=256, intermediate_size=768, num_hidden_layers=2, **heads)
    model = AutoModelForCausalLM.from_config(config)
    prompt, answers = torch.randint(VOCABULARY, (1, PROMPT)), torch.randint(VOCABULARY, (GROUP, ANSWER))
    input_ids, advantages = torch.cat([prompt.expand(GROUP, -1), answers], 1), torch.randn(GROUP)
    mask = (torch.arange(PROMPT + ANSWER) >= PROMPT).expand(GROUP, -1)

    def each_alone() -> int:
        for ids, advantage in zip(input_ids, advantages, strict=True):
            logits = model(ids[None, :-1], logits_to_keep=ANSWER, use_cache=False).logits[0]
            (advantage * torch.nn.functional.cross_entropy(logits, ids[PROMPT:]) / GROUP).backward()
        return input_ids[:, :-1].numel()

    def whole_step() -> int:
        options = {"objective": rk.Reinforce(), "max_tokens": MAX_TOKENS}
        return model_policy_backward(model, input_ids, None, None, advantages, mask, **options).work.tokens_run

    def measure(name: str, step: Callable[[], int]) -> torch.Tensor:
        step()  # our first call also checks the model
        model.zero_grad()
        start = time.perf_counter()
        print(f"{name:22}  {step():10,}  {time.perf_counter() - start:7.2f}")
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    print(f"One step of a small random Qwen3 on {GROUP} rollouts that share a prompt of {PROMPT} tokens.")
    print(f"{'':22}  tokens run  seconds")
    expected, actual = measure("each sequence alone", each_alone), measure("model_policy_backward", whole_step)
    print(f"The gradients differ by {(actual - expected).norm() / expected.norm():.0e} of their norm.")


if __name__ == "__main__":
    main()
