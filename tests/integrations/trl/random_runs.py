"""Whole runs on random settings, of stock TRL's trainer and of ours, in one process or in several."""

import random
import tempfile
from unittest import mock

import torch
from accelerate.utils import broadcast_object_list

from tests.integrations.trl import support
from tests.integrations.trl.support import EOS, HOSTS, MIXTURE, STOCK_LOSSES, VOCAB, make_trainer, saved_model

OF_BOTH = {
    "epsilon": (0.02, 0.2),
    "epsilon_high": (0.05, 1.05),
    "beta": (0.0, 0.0, 0.1),
    "temperature": (1.0, 0.8),
    "mask_truncated_completions": (False, False, True),
    "pad_to_multiple_of": (None, None, None, 2),
    "per_device_train_batch_size": (1, 2, 4),
    "gradient_accumulation_steps": (1, 2, 3, 4),
    "steps_per_generation": (4, 4, 8),
    "num_iterations": (1, 2),
    "activation_checkpointing": (False, False, True),
}
CHOICES = {
    "GRPO": OF_BOTH
    | {
        "loss_type": STOCK_LOSSES,
        "importance_sampling_level": ("token", "token", "sequence"),
        "use_bias_correction_kl": (True, False),
        "entropy_coef": (0.0, 0.0, 0.0, 0.05),
        "use_adaptive_entropy": (False, False, False, True),
        "top_entropy_quantile": (1.0, 1.0, 1.0, 0.63),
        "off_policy_mask_threshold": (None, None, 0.1),
        "vllm_importance_sampling_mode": ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask"),
    },
    "RLOO": OF_BOTH | {"normalize_advantages": (False, False, True)},
}
RUN = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 3, "num_generations": 4}
PROMPTS = [" ".join(support.WORDS[2 + index : 10 + index + index % 3]) for index in range(16)]


def random_rollouts(seed, lengths, with_candidates):
    def rollout_func(prompts, trainer):
        draw = random.Random(f"{seed} {trainer.state.global_step} {trainer.accelerator.process_index}")
        tokens = [[draw.randrange(2, VOCAB) for _ in range(draw.choice(lengths))] for _ in prompts]
        tokens = [ids if draw.random() < 0.3 else [*ids[:-1], EOS] for ids in tokens]
        rollouts = {
            "prompt_ids": trainer.processing_class(prompts)["input_ids"],
            "completion_ids": tokens,
            "logprobs": [[draw.choice([None, -2.0, -3.0, -4.0]) for _ in ids] for ids in tokens],
            "env_mask": [[int(draw.random() < 0.65) for _ in ids] for ids in tokens],
        }
        width = 6 - trainer.accelerator.process_index
        candidates = [[list({token, *draw.sample(range(VOCAB), width)}) for token in ids] for ids in tokens]
        return rollouts | ({"sampling_mask": candidates} if with_candidates else {})

    return rollout_func


def reward(prompts, **_):
    """Equal in every third group."""
    return [index * 7 % 5 / 4 * (index // 4 % 3 != 1) for index in range(len(prompts))]


def pass_on_candidates(stock):
    """Stock TRL takes them only from vLLM."""
    generate = stock._generate

    def with_candidates(prompts):
        *before, _, fields, images, tool_images = generate(prompts)
        return *before, fields.get("sampling_mask"), fields, images, tool_images

    stock._generate = with_candidates


def trained(host, as_vllm=False, resumes=False, own=None, **config):
    """With `resumes`, a new trainer makes the last step."""
    config = {"prompts": PROMPTS, "reward_funcs": reward, **RUN, **config, **({} if host is HOSTS[0] else own or {})}
    if resumes:
        folder = [tempfile.mkdtemp(dir=support._scratch.name)]
        if torch.distributed.is_initialized():
            broadcast_object_list(folder)
        config |= {"output_dir": folder[0], "save_strategy": "steps", "save_steps": 2}
    for limit in ({"max_steps": 2}, {}) if resumes else ({},):
        trainer = make_trainer(host, **config | limit)
        if "rollout_func" in config:
            trainer.use_vllm, trainer.vllm_generation, trainer._last_loaded_step = as_vllm, mock.Mock(), -1
            if host is HOSTS[0]:
                pass_on_candidates(trainer)
        trainer.train(resume_from_checkpoint=resumes and not limit)
        trainer.accelerator.wait_for_everyone()
    return {"weights": trainer.model.state_dict(), "history": trainer.state.log_history}


def random_runs(seed):
    """Stock TRL's results and ours. Every third seed is RLOO's, which generates for itself."""
    draw, algorithm = random.Random(seed), "GRPO" if seed % 3 else "RLOO"
    config = {name: draw.choice(values) for name, values in CHOICES[algorithm].items()}
    if algorithm == "GRPO":
        # With the first two, TRL cuts some micro-batches to one column.
        lengths = draw.choice([(1,), (1, 1, 1, 3), (1, 2, 3, 5), (1, 2, 3, 5)])
        config["rollout_func"] = random_rollouts(seed, lengths, with_candidates=draw.random() < 0.25)
        config["as_vllm"] = draw.random() < 0.4
    if draw.random() < 0.25:
        config |= {"model": saved_model("mixtral", **MIXTURE), "router_aux_loss_coef": 0.3}
    config |= {"resumes": draw.random() < 0.25, "own": {"token_budget": draw.choice([None, None, 1, 40])}}
    return [trained(host, algorithm=algorithm, **config) for host in HOSTS]
