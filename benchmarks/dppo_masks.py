"""How often DPPO's cheaper masks differ from the exact one in real updates: `python -m benchmarks.dppo_masks`.

A small chat model is rewarded for naming the sum of two numbers. Each generation is used up in several updates, so the
policy drifts away from the sampler. The updates use the exact mask. Counted are the tokens that have an advantage, in
every update but a generation's first, where nothing has drifted.
"""

import copy
import random
import re

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlkernels as rk
from rlkernels.integrations.transformers import model_divergence, model_policy_backward
from rlkernels.ops.head.topk_divergence import topk_divergence_with_sampled

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENERATIONS, UPDATES, GROUPS, ROLLOUTS = 2, 6, 2, 8  # each is a count within the one before
NEW_TOKENS, LEARNING_RATE, TOP_K, MAX_TOKENS = 24, 1e-5, 20, 1024
DELTAS = (0.15, 0.05)  # the first is that of the updates


@torch.no_grad()
def sampled(sampler, tokenizer):
    """One update's batch and advantages, with the sampler's log-probs of each token and of its top K."""
    pairs = [(random.randint(2, 19), random.randint(2, 19)) for _ in range(GROUPS)]
    chats = [[{"role": "user", "content": f"What is {a} plus {b}? Explain briefly."}] for a, b in pairs]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": NEW_TOKENS, "num_return_sequences": ROLLOUTS}
    output = sampler.generate(**prompts, **settings, return_dict_in_generate=True, output_logits=True)

    start = prompts["input_ids"].shape[1]
    completions = output.sequences[:, start:]
    is_end = completions == tokenizer.eos_token_id
    is_written = is_end.cumsum(1) <= is_end
    attention_mask = torch.cat([prompts["attention_mask"].repeat_interleave(ROLLOUTS, 0), is_written], 1)
    mask = attention_mask * (torch.arange(attention_mask.shape[1]) >= start)

    groups = torch.arange(len(completions)) // ROLLOUTS
    numbers = [re.findall(r"\d+", text) for text in tokenizer.batch_decode(completions)]
    rewards = torch.tensor([float(str(sum(pairs[group])) in each) for group, each in zip(groups, numbers, strict=True)])
    logprobs = torch.stack(output.logits, 1).log_softmax(-1)
    tops = (torch.nn.functional.pad(each, (0, 0, start, 0)) for each in logprobs.topk(TOP_K))
    old_logprobs = torch.nn.functional.pad(logprobs.gather(2, completions[..., None])[..., 0], (start, 0))
    return output.sequences, attention_mask, mask, rk.group_advantages(rewards, groups), old_logprobs, *tops


def update(policy, sampler, input_ids, attention_mask, mask, advantages, old_logprobs, top_logprobs, top_ids):
    """Adds the gradient. Returns `[3, tokens]`: the exact, the top-K and the binary divergence, or 0 if none blocks."""
    counted = mask.bool() & (advantages != 0)[:, None]
    with torch.no_grad():
        exact = model_divergence(policy, sampler, input_ids, attention_mask, counted, metric="tv")
    options = {"objective": rk.DPPO(delta=DELTAS[0]), "divergence": exact, "extra_ids": top_ids, "score_all": False}
    scores = model_policy_backward(
        policy, input_ids, attention_mask, old_logprobs, advantages, mask, max_tokens=MAX_TOKENS, **options
    ).scores
    top_k = topk_divergence_with_sampled(scores, input_ids, old_logprobs, top_ids, top_logprobs, "tv")
    change = scores.logprobs.exp() - old_logprobs.exp()
    return (torch.stack([exact, top_k, change.abs()]) * (change * advantages[:, None] > 0))[:, counted]


def main():
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    policy = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer, parts = torch.optim.Adam(policy.parameters(), LEARNING_RATE), []
    for _ in range(GENERATIONS):
        sampler = copy.deepcopy(policy)
        for index in range(UPDATES):
            divergences = update(policy, sampler, *sampled(sampler, tokenizer))
            optimizer.step()
            optimizer.zero_grad()
            parts += [divergences] if index else []

    divergences = torch.cat(parts, 1)
    print(f"{divergences.shape[1]} tokens with an advantage")
    for delta in DELTAS:
        exact, top_k, binary = divergences > delta
        print(
            f"δ = {delta}: the exact mask blocks {exact.sum()}; the top-{TOP_K} mask differs at "
            f"{(top_k != exact).sum()} and the binary mask at {(binary != exact).sum()}"
        )


if __name__ == "__main__":
    main()
