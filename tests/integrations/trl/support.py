"""Tiny random models, an offline tokenizer, and stock TRL's trainer beside ours."""

import math
import os
import tempfile
import zlib
from functools import cache

import huggingface_hub.constants
import pytest
import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, PrinterCallback

import rlkernels.integrations.trl as ours

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

PAD, EOS, VOCAB = 0, 1, 24
WORDS = ["<pad>", "<|im_end|>", *(f"w{index}" for index in range(2, VOCAB))]
HOSTS = (trl, ours)
STOCK_LOSSES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "sapo", "vespo")
MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.1}
ROWS, WIDTH = 6, 7

_scratch = tempfile.TemporaryDirectory()
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
    "pad_token_id": PAD,
    "bos_token_id": EOS,
    "eos_token_id": EOS,
}
_SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "report_to": [],
    "disable_tqdm": True,
    "save_strategy": "no",
    "logging_steps": 1,
    "max_steps": 4,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "num_generations": 2,
    "max_completion_length": 8,
    # Adam would blow the rounding error of a gradient near 0 up to a full step.
    "optim": "sgd",
    "learning_rate": 0.3,
    "lr_scheduler_type": "constant",
}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token=WORDS[PAD], eos_token=WORDS[EOS], padding_side="left", chat_template=template
    )


def tiny_model(family="llama", **config):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **{**_SIZES, **config}))


@cache
def saved_model(family="llama", **config):
    """A folder, because TRL loads the reference model from where the policy came."""
    folder = tempfile.mkdtemp(dir=_scratch.name)
    tiny_model(family, **config).save_pretrained(folder)
    return folder


def reward(completion_ids, **_):
    return [zlib.crc32(bytes(ids)) % 5 / 4 for ids in completion_ids]


def make_trainer(host, model=None, *, algorithm="GRPO", prompts=None, reward_funcs=reward, columns=None, **config):
    keywords = {name: config.pop(name) for name in ("peft_config", "rollout_func", "objective") if name in config}
    prompts = prompts or [" ".join(WORDS[2 + index : 4 + index + index % 3]) for index in range(16)]
    trainer = getattr(host, algorithm + "Trainer")(
        saved_model() if model is None else model,
        reward_funcs,
        getattr(host, algorithm + "Config")(
            **{"output_dir": tempfile.mkdtemp(dir=_scratch.name), **_SETTINGS, **config}
        ),
        train_dataset=Dataset.from_dict({"prompt": prompts, **(columns or {})}),
        eval_dataset=Dataset.from_dict({"prompt": prompts[:4]}),
        processing_class=tokenizer(),
        **keywords,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def scripted_rollouts(prompts, trainer):
    """Ragged completions with an environment's token in the longer ones, and log-probs far from the model's."""
    generator = torch.Generator().manual_seed(100 * trainer.accelerator.process_index + trainer.state.global_step)
    lengths = torch.randint(1, 7, (len(prompts),), generator=generator).tolist()
    return {
        "prompt_ids": trainer.processing_class(prompts)["input_ids"],
        "completion_ids": [[*torch.randint(2, VOCAB, (n,), generator=generator).tolist(), EOS] for n in lengths],
        "logprobs": [(-4 * torch.rand(n + 1, generator=generator)).tolist() for n in lengths],
        "env_mask": [[int(n < 4 or position != 2) for position in range(n + 1)] for n in lengths],
    }


def micro_batch(trainer, lengths=(7, 5, 3, 0, 6, 1), support=False):
    """What TRL hands to compute_loss, with drift large enough for every clip to act and one fully masked row."""
    generator = torch.Generator().manual_seed(1)
    width = max(*lengths, 1)
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    inputs = {
        "prompt_ids": torch.randint(2, VOCAB, (ROWS, 4), generator=generator),
        "prompt_mask": (torch.arange(4) >= torch.arange(ROWS)[:, None] % 3).long(),
        "completion_ids": torch.randint(2, VOCAB, (ROWS, width), generator=generator) * mask,
        "completion_mask": mask,
        "advantages": torch.tensor([1.2, -0.7, 0.0, 0.4, -1.1, 0.9]),
        "num_items_in_batch": 3 * mask.sum(),
    }
    if support:
        candidates = torch.rand(ROWS, width, VOCAB, generator=generator).argsort(-1)[..., :5]
        candidates[candidates == inputs["completion_ids"][..., None]] = -1
        candidates[..., 1] = inputs["completion_ids"]
        candidates[0, 0, [0, 2, 3, 4]] = -1
        inputs["sampling_mask"] = candidates.masked_fill(mask[..., None] == 0, -1)
    with torch.no_grad():
        current = scores(trainer, inputs)[0]
    row_shift = torch.tensor([-0.4, 0.5, 0.1, 0.0, -0.6, 0.1])[:, None]
    for name in ("old", "ref", "sampling"):
        noise = 0.4 * torch.randn(ROWS, width, generator=generator)
        inputs[f"{name}_per_token_logps"] = (current + noise + row_shift).clamp(max=0) * mask
    inputs["sampling_per_token_logps"][1, width // 2] = math.nan
    return inputs


def joined(inputs):
    return [torch.cat([inputs["prompt_" + name], inputs["completion_" + name]], 1) for name in ("ids", "mask")]


def scores(trainer, inputs, compute_entropy=True):
    return trainer._get_per_token_logps_and_entropies(
        trainer.model,
        *joined(inputs),
        inputs["completion_ids"].shape[1],
        compute_entropy=compute_entropy,
        sampling_mask=inputs.get("sampling_mask"),
    )[:2]


def logit_table(model, inputs, temperature=1.0):
    """`[B, T, V]` log-probs at the completions, from the model's own forward on each sequence without its padding."""
    width, tables = inputs["completion_ids"].shape[1], []
    for ids, real, length in zip(*joined(inputs), inputs["completion_mask"].sum(1).tolist(), strict=True):
        logits = model(input_ids=ids[real != 0][None], use_cache=False).logits[0]
        table = (logits[len(logits) - length - 1 : -1].float() / temperature).log_softmax(-1)
        tables.append(torch.nn.functional.pad(table, (0, 0, 0, width - length)))
    return torch.stack(tables)


def logit_scores(model, inputs, temperature=1.0):
    table = logit_table(model, inputs, temperature)
    return table.gather(-1, inputs["completion_ids"][..., None])[..., 0], -(table.exp() * table).sum(-1)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: value.grad for name, value in model.named_parameters() if value.grad is not None}


def run_loss(trainer, inputs, mode="train", accumulation=2):
    """The loss, the gradients and the metrics of one micro-batch."""
    trainer.model.train(mode == "train")
    trainer.current_gradient_accumulation_steps = accumulation
    trainer._metrics[mode].clear()
    loss = trainer.compute_loss(trainer.model, inputs)
    metrics = {name: value for name, (value,) in trainer._metrics[mode].items()}
    return loss.detach(), gradients(trainer.model, loss), metrics


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_same_history(actual, expected):
    """Every line of stock TRL's log, but for the timings."""
    assert len(actual) == len(expected)
    for ours_line, stock_line in zip(actual, expected, strict=True):
        names = {name for name in ours_line if "drift/" not in name and "work/" not in name}
        assert names == set(stock_line)
        names = [name for name in names if not name.endswith(("time", "per_second"))]
        assert {name: ours_line[name] for name in names} == pytest.approx(
            {name: stock_line[name] for name in names}, rel=1e-4, abs=1e-5
        )
