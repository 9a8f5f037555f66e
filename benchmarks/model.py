"""The real model of the TRL step and of serving."""

import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def model_folder() -> str:
    """Skips the test where the model is neither in the cache nor within reach."""
    pytest.importorskip("transformers")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return snapshot_download(MODEL, allow_patterns=["*.safetensors", "config.json", "tokenizer*"])
    except LocalEntryNotFoundError:
        pytest.skip(f"{MODEL} is not in the cache and cannot be downloaded")
