"""Real multi-turn tool use: the first conversations of the Berkeley Function Calling Leaderboard.

The data is `multi_turn_base` of the package `bfcl-eval`, by the Gorilla team at UC Berkeley, under Apache-2.0. It has
the tools, the user's turns and the right calls, but not what the tools return. The chat template is Qwen3's, from TRL's
copy, and the tokenizer is SmolLM2's. The template writes an empty thought into the last turn alone, so each turn is a
sample.
"""

import json
from importlib import metadata

import pytest

from benchmarks.model import model_folder
from benchmarks.workloads import Rollout

VOCAB_SIZE = 49_152
_CONVERSATIONS = 2
_TOOL_FILES = {"GorillaFileSystem": "gorilla_file_system", "TwitterAPI": "posting_api"}


def tool_calls(scale=1.0):
    """Below a scale of 1, each prompt loses its start."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_folder())
    tokenizer.chat_template = _text("trl", "trl/chat_templates/qwen3.jinja")
    tasks, answers = _records("BFCL_v4_multi_turn_base"), _records("possible_answer/BFCL_v4_multi_turn_base")
    samples = []
    for task, answer in zip(tasks[:_CONVERSATIONS], answers, strict=False):
        files = (f"multi_turn_func_doc/{_TOOL_FILES[name]}" for name in task["involved_classes"])
        # The leaderboard too shows a model no schema of a tool's reply.
        tools = [
            {key: tool[key] for key in ("name", "description", "parameters")}
            for file in files
            for tool in _records(file)
        ]
        messages, options = [], {"tools": tools, "return_dict": False}
        for turn, calls in zip(task["question"], answer["ground_truth"], strict=True):
            messages += turn
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)
            messages.append({"role": "assistant", "content": f"[{', '.join(calls)}]"})
            completion = tokenizer.apply_chat_template(messages, **options)[len(prompt) :]
            samples.append(Rollout(prompt[-round(len(prompt) * scale) :], completion, 1.0))
    return samples


def _records(name):
    return [json.loads(line) for line in _text("bfcl-eval", f"bfcl_eval/data/{name}.json").splitlines()]


def _text(package, path):
    try:
        return metadata.distribution(package).locate_file(path).read_text(encoding="utf-8")
    except metadata.PackageNotFoundError:
        pytest.skip(f"{package} is not installed")
