"""The model: loading it, choosing what trains, teaching it the answer's format, and asking it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from tempfile import TemporaryDirectory
from typing import Any

import torch
from answers import CONFIDENCES, DECISIONS, INSTRUCTIONS, Answer
from options import TINY
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast
from transformers.pytorch_utils import Conv1D

from rlkernels.integrations.transformers import model_logprobs


def load(name: str, claims: list[str]) -> tuple[Any, Any]:
    """The model in float32 and its tokenizer. `TINY` is a random one, built without a download."""
    if name != TINY:
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tokenizer
    pieces = ByteLevelBPETokenizer()
    texts = [f"{claim}\n{answer}" for claim in claims for answer in format_examples(claim)]
    pieces.train_from_iterator(texts, vocab_size=400, special_tokens=["<pad>", "</s>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=pieces, pad_token="<pad>", eos_token="</s>", padding_side="left"
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(tokenizer), pad_token_id=0, bos_token_id=None, eos_token_id=1, **sizes)
    return AutoModelForCausalLM.from_config(config), tokenizer


def freeze_lower_layers(model: Any, top_layers: int) -> None:
    """The backward pass then ends where the top layers begin. 0 freezes nothing."""
    if top_layers:
        depth = model.config.num_hidden_layers
        stack = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == depth)
        model.requires_grad_(False)
        stack[-top_layers:].requires_grad_(True)


def find_targets(model: Any, modules: list[str]) -> list[str]:
    """The full names of the unfrozen linear layers that `--modules` means. The head is never one of them."""
    linear = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D)
        and layer.weight.requires_grad
        and layer is not model.get_output_embeddings()
    ]
    known = sorted({name.rpartition(".")[2] for name in linear})
    if unknown := set(modules) - {"all", *known}:
        raise SystemExit(f"--modules: this model has no {', '.join(sorted(unknown))}; use all, or any of {known}")
    return [name for name in linear if "all" in modules or name.rpartition(".")[2] in modules]


def train_only(model: Any, targets: list[str], lora_rank: int) -> Any:
    if lora_rank:
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(task_type="CAUSAL_LM", r=lora_rank, lora_alpha=2 * lora_rank, target_modules=targets)
        return get_peft_model(model, config)
    model.requires_grad_(False)
    for name in targets:
        model.get_submodule(name).requires_grad_(True)
    return model


def make_prompt(tokenizer: Any, claim: str, *, instruct: bool) -> str:
    """A model that was taught the format needs no instructions, which are longer than the claim."""
    if not instruct:
        return f"Claim: {claim}\n"
    request = f"{INSTRUCTIONS}\n\nClaim: {claim}\n"
    if tokenizer.chat_template is None:
        return request
    messages = [{"role": "user", "content": request}]
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def check_fit(model: Any, tokenizer: Any, prompts: list[str], max_tokens: int) -> None:
    """A prompt is never cut, so one that is too long stops the run before it starts."""
    longest = max(map(len, tokenizer(prompts).input_ids))
    if longest + max_tokens > (limit := getattr(model.config, "max_position_embeddings", float("inf"))):
        raise SystemExit(
            f"A prompt of {longest} tokens and its answer exceed the model's {limit}: use fewer --claim-fields"
        )


def format_examples(claim: str) -> list[Answer]:
    """Well-formed answers that know nothing: each decision at each confidence, and the claim's last words."""
    reason = " ".join(claim.rstrip(".").split()[-3:])
    return [Answer(decision, confidence, reason) for decision, confidence in product(DECISIONS, CONFIDENCES)]


def teach_format(model: Any, tokenizer: Any, claims: list[str], steps: int, learning_rate: float, seed: int) -> None:
    """Supervised steps on `format_examples`, so that rollouts parse and differ from the first batch on.

    Too few steps leave one decision far likelier than the rest, and rewards cannot teach what is never tried.
    """
    rng = random.Random(seed)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, learning_rate, betas=(0.8, 0.95), weight_decay=0, fused=True)
    # Ending at 0 keeps the last batch from deciding which answers get explored.
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    model.train()
    for _ in range(steps):
        claim = rng.choice(claims)
        prompt = tokenizer(make_prompt(tokenizer, claim, instruct=False)).input_ids
        texts = [f"{answer}{tokenizer.eos_token}" for answer in format_examples(claim)]
        rows = [prompt + answer for answer in tokenizer(texts, add_special_tokens=False).input_ids]
        inputs = tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="pt").to(model.device)
        is_answer = inputs.attention_mask.bool()
        is_answer[:, : len(prompt)] = False
        # The answers share their prompt and their first lines, which `model_logprobs` runs once.
        scores = model_logprobs(model, inputs.input_ids, inputs.attention_mask, is_answer)
        (-scores.logprobs.sum() / is_answer.sum()).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


@contextmanager
def as_reference(model: Any) -> Iterator[None]:
    """A trainer made in this block takes the model as it is now for its reference policy.

    TRL loads that policy by the model's name, which would give the weights from before the format steps.
    """
    name = model.config.name_or_path
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        model.config.name_or_path = folder
        yield
    model.config.name_or_path = name


def answer_greedily(model: Any, tokenizer: Any, prompts: list[str], max_tokens: int, batch_size: int = 30) -> list[str]:
    model.eval()
    special = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    texts = []
    for start in range(0, len(prompts), batch_size):
        inputs = tokenizer(prompts[start : start + batch_size], padding=True, return_tensors="pt").to(model.device)
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=max_tokens, use_cache=True, **special)
        texts += tokenizer.batch_decode(tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return texts
