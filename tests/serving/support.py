"""Tiny random models, built in ways that Transformers 4.51 and 5 both accept."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

VERSION_1 = Path(__file__).parents[1] / "data" / "serving_v1"
LABELS = ["contradiction", "entailment", "neutral"]
REQUEST = {"policy": "Fire is covered.", "evidence": "It burnt.", "claim": "We pay."}
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
VOCAB = len(SPECIAL) + 256
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.4,
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
}
DECODER = {**SIZES, "num_key_value_heads": 2, "max_position_embeddings": 128}


def save_tokenizer(folder, model=None, pair="<s> $A </s> $B </s>"):
    """By default one token a byte."""
    pieces = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(model or models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace() if model else pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", pair, [("<s>", 0), ("</s>", 2)])
    backend.enable_truncation(8)  # published tokenizers carry such settings
    names = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), SPECIAL, strict=True))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **names
    )
    tokenizer.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", model_max_length=10**30)


def byte_ids(text):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str(text)
    return [len(SPECIAL) + alphabet.index(char) for piece, _ in pieces for char in piece]


def classifier(seed=0, **config):
    torch.manual_seed(seed)
    settings = {**SIZES, "max_position_embeddings": 98, "id2label": dict(enumerate(LABELS)), **config}
    return transformers.RobertaForSequenceClassification(transformers.RobertaConfig(**settings)).eval()


def causal_lm(family="llama", seed=0, **config):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **{**DECODER, **config})
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    save_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({**values, **changes}))


@torch.no_grad()
def plain_scores(model, prompt_ids, completion_ids, temperature=1.0):
    logits = model(torch.tensor([prompt_ids + completion_ids])).logits[0, len(prompt_ids) - 1 : -1]
    logprobs = (logits.double() / temperature).log_softmax(-1)
    picked = logprobs.gather(1, torch.tensor(completion_ids)[:, None])[:, 0]
    return picked.tolist(), torch.special.entr(logprobs.exp()).sum(1).tolist()


def untimed(reply):
    return {key: value for key, value in reply.items() if key != "timing_ms"}
