"""`DistillationTrainer` beside TRL's own, from the same seed."""

import tempfile

import pytest
import torch
import trl
from datasets import Dataset
from transformers import PrinterCallback

from tests.integrations.trl import support
from tests.integrations.trl.support import HOSTS, WORDS, assert_close, assert_same_history, ours, saved_model
from tests.integrations.trl.test_images import ROLLOUTS
from tests.models.vision import MODELS, Pictures

# They begin with one system prompt.
PROMPTS = [" ".join(WORDS[2:14] + WORDS[14 + index % 7 : 16 + index % 9]) for index in range(16)]
SETTINGS = {name: value for name, value in support._SETTINGS.items() if name != "num_generations"}
SETTINGS |= {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
TEACHER_IDS = ["wide"] * 6 + ["capped", "wide"] * 5


def make_trainer(host, kind=None, several_teachers=False, peft_config=None, config_host=None, models=(), **config):
    teachers = {"wide": saved_model(hidden_size=24), "capped": saved_model("gemma2", final_logit_softcapping=2.0)}
    data = Dataset.from_dict({"prompt": PROMPTS} | ({"teacher_id": TEACHER_IDS} if several_teachers else {}))
    folder = tempfile.mkdtemp(dir=support._scratch.name)
    trainer = (kind or host.DistillationTrainer)(
        *(models or (saved_model(), teachers if several_teachers else teachers["wide"])),
        (config_host or host).DistillationConfig(output_dir=folder, **SETTINGS | config),
        train_dataset=data,
        eval_dataset=data.select(range(4, 12)),
        processing_class=support.tokenizer(),
        peft_config=peft_config,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def trained(trainer):
    trainer.train()
    trainer.evaluate()
    return trainer


def assert_as_stock(actual, stock):
    assert_close(actual.model.state_dict(), stock.model.state_dict())
    assert_same_history(actual.state.log_history, stock.state.log_history)


@pytest.mark.parametrize(
    ("config", "own"),
    [
        ({"beta": 1.0}, {}),
        ({"beta": 0.0, "activation_checkpointing": True}, {"token_budget": 1}),
        ({"beta": 0.3, "temperature": 0.7, "several_teachers": True}, {}),
        ({"beta": 0.5, "several_teachers": True}, {"savings": False}),
    ],
)
def test_it_ends_at_stock_weights_with_stock_logs(config, own):
    stock, actual = trained(make_trainer(trl, **config)), trained(make_trainer(ours, **config, **own))
    assert not torch.equal(stock.model.lm_head.weight, support.tiny_model().lm_head.weight)
    assert_as_stock(actual, stock)


def test_the_micro_batches_of_a_step_share_their_prefix():
    trainer = make_trainer(ours, config_host=trl, max_steps=1)
    trainer.train()
    line = trainer.state.log_history[0]
    # Each of the two models runs the system prompt for one of the four rollouts.
    assert line["work/tokens_run"] <= line["work/tokens_given"] - 2 * 3 * 12
    assert line["work/tokens_run"] == 2 * line["work/tokens_with_gradient"]


def test_a_tools_reply_is_left_out():
    trainers = [make_trainer(host) for host in HOSTS]
    inputs = support.micro_batch(support.make_trainer(ours))
    inputs["tool_mask"] = (torch.arange(support.WIDTH) % 3 != 0).long().expand(support.ROWS, -1)
    assert_close(*(support.run_loss(trainer, inputs) for trainer in trainers))


@pytest.mark.parametrize("can_be_divided", [True, False])
def test_images(can_be_divided, monkeypatch):
    pictures = Pictures("qwen2_5_vl", ROLLOUTS[::4])
    (ids, real, mask), start = pictures.batch, int(pictures.batch.mask.any(0).nonzero()[0])
    batch = {"prompt_ids": ids[:, :start], "prompt_mask": real[:, :start], "num_items_in_batch": mask.sum()}
    batch |= {"completion_ids": ids[:, start:], "completion_mask": real[:, start:], "num_images": [1, 1, 2, 1]}
    monkeypatch.setattr(trl.DistillationTrainer, "_generate_and_score_completions", lambda *_: batch | pictures.inputs)
    if not can_be_divided:
        monkeypatch.setattr("rlkernels.models.inputs.Images.of", lambda *_: None)

    def run(host):
        student, teacher = MODELS["qwen2_5_vl"](), MODELS["qwen2_5_vl"]()
        teacher.lm_head.weight.data *= 2
        (trainer := make_trainer(host, models=(student, teacher), max_steps=1, pad_to_multiple_of=None)).train()
        return trainer

    assert_as_stock(run(ours), run(trl))


@pytest.mark.parametrize("method", ["compute_loss", "_compute_loss", "_get_last_hidden_state"])
def test_a_subclass_keeps_its_loss(method):
    def run(host):
        def doubled(self, *arguments, **keywords):
            result = getattr(host.DistillationTrainer, method)(self, *arguments, **keywords)
            return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

        return trained(make_trainer(host, type("Doubled", (host.DistillationTrainer,), {method: doubled}), max_steps=1))

    assert_as_stock(run(ours), run(trl))


def test_adapters():
    peft = pytest.importorskip("peft")

    def lora(*modules):
        return {"peft_config": peft.LoraConfig(r=2, target_modules=list(modules)), "max_steps": 1}

    assert_as_stock(*(trained(make_trainer(host, **lora("v_proj"))) for host in (ours, trl)))
    (trainer := make_trainer(ours, **lora("lm_head"))).train()
    assert trainer.model.get_output_embeddings().lora_B["default"].weight.any()
    on_stock_loss = type("OnStockLoss", (ours.DistillationTrainer,), {"_compute_loss": None})
    with pytest.raises(ValueError, match="would ignore the adapter on lm_head"):
        make_trainer(ours, on_stock_loss, **lora("lm_head"))


def test_refusals():
    with pytest.raises(ValueError, match=r"trl\.DistillationTrainer does not know token_budget"):
        make_trainer(trl, config_host=ours, token_budget=100)
    with pytest.raises(ValueError, match="token_budget"):
        make_trainer(ours, token_budget=0)
    with pytest.raises(TypeError, match="record_dir"):
        make_trainer(ours, record_dir="run")
    with pytest.raises(ValueError, match="teacher_model must be given"):
        ours.DistillationTrainer(saved_model())
