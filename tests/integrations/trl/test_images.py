"""Steps with images, beside stock TRL's. A stand-in for the processor gives each prompt's images."""

import pytest
import torch

from tests.integrations.trl.support import EOS, HOSTS, assert_close, assert_same_history, make_trainer
from tests.models.support import IMAGE
from tests.models.vision import MODELS, Pictures

PROMPTS = [[5, "a", 6, 7], [5, "b", 6, 7], [3, "a", 6, "c"], [4, "c", 7]]
ROLLOUTS = [(prompt, [8 + row, 9, EOS][row % 2 :]) for prompt in PROMPTS for row in range(4)]


def with_images(trainer, pictures):
    """In the place of TRL's processing, so that all that follows is TRL's own."""
    start = int(pictures.batch.mask.any(0).nonzero()[0])
    ids, real, _ = pictures.batch
    batch = {"prompt_ids": ids[:, :start], "prompt_mask": real[:, :start], "advantages": torch.arange(16) % 3 - 1.0}
    batch |= {"completion_ids": ids[:, start:], "completion_mask": real[:, start:]}
    further = pictures.inputs | {"num_images": ((ids == IMAGE).sum(1) // 4).tolist()}
    batch |= further | {"num_items_in_batch": real[:, start:].sum()}

    def generate_and_score(self, _):
        if self.args.gradient_accumulation_steps % self.args.steps_per_generation == 0:
            return dict(batch)
        self._generate(["w2"])
        with torch.no_grad():
            old = self._get_per_token_logps_and_entropies(self.model, ids, real, ids.shape[1] - start, 2, **further)[0]
        return batch | {"old_per_token_logps": old}

    trainer._generate_single_turn = lambda *_, **__: ([[EOS]], None, None)
    return generate_and_score


def trained(host, family, monkeypatch, **config):
    settings = {"per_device_train_batch_size": 2, "steps_per_generation": 8, "max_steps": 2, "pad_to_multiple_of": None}
    trainer, pictures = make_trainer(host, MODELS[family](), **settings | config), Pictures(family, ROLLOUTS)
    monkeypatch.setattr(HOSTS[0].GRPOTrainer, "_generate_and_score_completions", with_images(trainer, pictures))
    trainer.train()
    return trainer


@pytest.mark.parametrize("accumulation", [8, 4], ids=["one step a generation", "two steps"])
@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl", "gemma3"])
def test_a_run_ends_at_stock_weights_with_stock_logs(family, accumulation, monkeypatch):
    stock, run = (trained(host, family, monkeypatch, gradient_accumulation_steps=accumulation) for host in HOSTS)
    assert_close(run.model.state_dict(), stock.model.state_dict(), 1e-4)
    assert_same_history(run.state.log_history, stock.state.log_history)
    line = run.state.log_history[0]
    assert line["work/tokens_given"] == Pictures(family, ROLLOUTS).batch.attention_mask.sum()
    if family != "gemma3":  # whose images attend in both directions
        assert line["work/tokens_run"] < (0.45 if accumulation == 8 else 0.7) * line["work/tokens_given"]


def test_images_that_cannot_be_divided_keep_trls_micro_batches(monkeypatch, caplog):
    monkeypatch.setattr("rlkernels.models.inputs.Images.of", lambda *_: None)
    stock, run = (trained(host, "llava", monkeypatch, gradient_accumulation_steps=4) for host in HOSTS)
    assert_close(run.model.state_dict(), stock.model.state_dict(), 1e-4)
    assert_same_history(run.state.log_history, stock.state.log_history)
    assert "cannot tell which of their images" in caplog.text
