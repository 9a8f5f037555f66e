"""Trains a tiny policy with DPPO to count: each token should be the previous one plus one, modulo 16."""

import torch
from torch import nn

import rlkernels as rk

VOCABULARY, LENGTH, GROUP = 16, 12, 8
ITERATIONS, EPOCHS = 32, 4


@torch.no_grad()
def roll_out(policy: nn.Module) -> tuple[torch.Tensor, torch.Tensor]:
    """A group of completions for each possible first token, and the log-probs that they were sampled with."""
    tokens, logprobs = [torch.arange(VOCABULARY).repeat_interleave(GROUP)], []
    for _ in range(LENGTH):
        distribution = torch.distributions.Categorical(logits=policy(tokens[-1]))
        tokens.append(distribution.sample())
        logprobs.append(distribution.log_prob(tokens[-1]))
    return torch.stack(tokens, dim=1), torch.stack(logprobs, dim=1)


def main() -> None:
    torch.manual_seed(0)
    policy = nn.Sequential(nn.Embedding(VOCABULARY, 32), nn.Tanh(), nn.Linear(32, VOCABULARY))
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.007)
    dppo = rk.DPPO(delta=0.1)

    print("Training a tiny policy to count. Its reward is the share of its tokens that are right.")
    print("iteration  reward  masked by DPPO  PPO would clip  drift q99")
    for iteration in range(1, ITERATIONS + 1):
        tokens, old_logprobs = roll_out(policy)
        context, completion = tokens[:, :-1], tokens[:, 1:]
        rewards = (completion == (context + 1) % VOCABULARY).float().mean(1)
        advantages = rk.group_advantages(rewards, group_ids=tokens[:, 0])

        # Reusing the rollouts lets the policy drift from the sampler, which is when the trust region acts.
        for _ in range(EPOCHS):
            logprobs = rk.token_logprobs(policy(context), completion).logprobs
            loss, _ = rk.policy_loss(logprobs, old_logprobs, advantages, objective=dppo)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        if iteration == 1 or iteration % 4 == 0:
            drift = rk.drift_stats(logprobs, old_logprobs, advantages, dppo=dppo).to_dict()
            print(
                f"{iteration:9}  {rewards.mean():6.3f}  {drift['dppo_masked_token_fraction']:14.1%}"
                f"  {drift['ppo_clip_fraction']:14.1%}  {drift['policy_drift_abs_p_q99']:9.3f}"
            )


if __name__ == "__main__":
    main()
