"""What the pages take for granted: a clone, models on the hub, the reader's own files and a Tinker account."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.docs.pages import ROOT

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLASSIFIER = "cross-encoder/nli-MiniLM2-L6-H768"


def prepare(text, real_models):
    """Fills the current folder for a page whose code is `text`, and gives the names that its Python may use."""
    shutil.copytree(ROOT / "tests" / "data", "tests/data")
    Path("examples").symlink_to(ROOT / "examples")
    # A folder with the name of a model on the hub is read in its place.
    for name in (LANGUAGE_MODEL, CLASSIFIER):
        if not real_models and name.partition("/")[2] in text:
            _save_tiny_model(name, classifier=name == CLASSIFIER)
    if "my-model" in text:
        _save_tiny_model("my-model", classifier=True)
        generator = torch.Generator().manual_seed(0)
        logits = 2 * torch.randn(100, 3, generator=generator)
        labels = logits.softmax(1).multinomial(1, generator=generator).flatten()
        rows = ({"logits": row, "label": label} for row, label in zip(logits.tolist(), labels.tolist(), strict=True))
        Path("saved.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {"training_client": SimpleNamespace(forward_backward_custom=_forward_backward_offline)}


def _save_tiny_model(folder, classifier):
    from tests.serving import support

    support.save(support.classifier() if classifier else support.causal_lm(), Path(folder))


def _forward_backward_offline(data, loss_fn):
    """Tinker's own client code, on made-up log-probs in place of its servers'."""
    from tinker import TrainingClient, types

    outputs = [{"logprobs": types.TensorData.from_torch(-torch.rand(datum.model_input.length))} for datum in data]
    result = TrainingClient._compute_custom_loss(data, loss_fn, types.ForwardBackwardOutput("ArrayRecord", outputs))
    return SimpleNamespace(result=lambda: result)
