"""An actor's update through verl's own worker, with our engine beside verl's.

The update is one AdamW step of SmolLM2-135M-Instruct by `TrainingWorker`, with FSDP2 on one rank, float32 and verl's
default gradient checkpointing. The batches are those of test_model.py, each in one micro-batch. All contenders must
give the same gradient norm.

The rival is verl's engine on a padded batch. verl's default is a padding-free row, but without FlashAttention that row
attends under a mask of its whole length, which is slow only because this is a CPU. For the same reason verl takes its
log-probs row by row here. `--large` adds the padding-free row and verl's own fused head, both of which hold fewer
logits than the padded batch.

Memory is the peak above the weights and the optimiser's state. It includes the gradients and FSDP's copies of them,
which no head can save.
"""

import contextlib
from functools import partial
from types import MethodType

import pytest

from benchmarks.harness.contest import Case, Contender
from benchmarks.harness.machine import ON_GPU
from benchmarks.harness.results import OURS
from benchmarks.harness.section import Headline, Section
from benchmarks.model import model_folder
from benchmarks.test_model import BATCHES, LONG, SHORT, VOCAB_SIZE, rollouts

CASES = {"verl update, long prompts": LONG, "verl update, short prompts": SHORT}
PADDED = "verl, padded"
RIVALS = {
    PADDED: {"use_remove_padding": False},
    "verl, padding-free": {},
    "verl, fused head": {
        "use_remove_padding": False,
        "use_fused_kernels": True,
        "fused_kernel_options": {"impl_backend": "torch"},
    },
}
SECTION = Section(
    "A verl update",
    """
    This is one DPPO update of the same model by verl's own worker, on a padded batch. **Expect a smaller gain on a
    GPU**, where verl skips the padding with FlashAttention and has faster log-probs. With short prompts the gradients
    are most of the peak, so little memory is saved over that padding-free engine.
    """,
    order=16,
    headlines=[Headline([*CASES], "A whole actor update", {PADDED: "verl's padded engine"})],
)


def load(name, folder):
    """The update as a function, which gives the gradient's norm. At a learning rate of 0 every update is the same."""
    from transformers import LlamaForCausalLM

    import rlkernels.integrations.verl.plugin
    from tests.integrations.verl.inputs import actor_config
    from tests.integrations.verl.worker import training_worker

    config = actor_config("rlkernels_dppo_tv" if name == OURS else "dppo_tv")
    own_forward = LlamaForCausalLM.forward
    with rlkernels.integrations.verl.use_fused_engine() if name == OURS else contextlib.nullcontext():
        worker = training_worker(folder, config, None, model=RIVALS.get(name))
    if LlamaForCausalLM.forward is not own_forward:  # verl's fused head patches the class, which the others use too
        worker.engine.module.forward = MethodType(LlamaForCausalLM.forward, worker.engine.module)
        LlamaForCausalLM.forward = own_forward
    return partial(update, worker)


def update(worker, fields):
    from verl.utils import tensordict_utils

    from tests.integrations.verl.worker import as_v1_sends

    sizes = dict.fromkeys(["global_batch_size", "mini_batch_size", "micro_batch_size_per_gpu"], len(fields))
    output = worker.train_mini_batch(as_v1_sends(fields, temperature=1.0, **sizes))
    return tensordict_utils.get(output, "metrics")["grad_norm"][0]


def as_fields(input_ids, attention_mask, old_logprobs, advantages, mask):
    from tests.integrations.verl.worker import padded_fields

    width = int(mask[0].byte().argmax())
    live = mask[:, width:].long()
    responses = {"old_log_probs": old_logprobs[:, width:], "advantages": advantages[:, None] * live}
    return (padded_fields(input_ids, attention_mask, width, response_mask=live, **responses),)


def check(theirs, expected):
    assert theirs == pytest.approx(expected, rel=1e-3), f"gradient norm {theirs:.6g} for {expected:.6g}"


@pytest.mark.parametrize("label", CASES)
def test_actor_update(bench, quick, label, pytestconfig, tmp_path):
    if ON_GPU:
        bench.skip(label, "it runs verl's worker on the tests' CPU platform")
    if quick and CASES[label] != LONG:
        pytest.skip("in a quick run the batches are all the same")
    pytest.importorskip("verl")
    from tests.integrations.verl.worker import on_the_cpu
    from tests.models.support import tiny_model

    small = as_fields(*rollouts([(2, 2, False)], 1, 2, groups=2, group_size=2))
    if quick:
        tiny_model(vocab_size=VOCAB_SIZE, tie_word_embeddings=True).save_pretrained(tmp_path)
    folder, inputs = (tmp_path, small) if quick else (model_folder(), as_fields(*BATCHES[CASES[label]]()))
    rivals = RIVALS if quick or pytestconfig.option.large else [PADDED]
    contenders = [Contender(OURS, partial(load, OURS, folder), "ours")]
    contenders += [Contender(name, partial(load, name, folder)) for name in rivals]
    with on_the_cpu():
        bench(label, Case(inputs, contenders, check, small_inputs=small, fresh_memory=True))
