"""One call of each op, forward and backward."""

import rlkernels as rk
from tests.support.divergence import run_divergence
from tests.support.rollouts import run_correction, run_gae, run_value_loss
from tests.support.tokens import make_batch, run_drift, run_loss, run_mask
from tests.support.vocab import make_head, make_logits, run_linear, run_token


def make_inputs(seed):
    """Large enough that every kernel shares its work among threads."""
    top = make_batch((8192, 20), seed)
    return make_batch((16, 8192), seed), make_logits((32, 16384), seed=seed), make_head((64,), 8, 8192, seed=seed), top


def run_every_op(target, inputs):
    tokens, logits, (head, token_ids), (top, old_top, _, _) = inputs
    return [
        *run_loss(target, *tokens, objective=rk.DPPO()),
        *run_loss(target, *tokens, objective=rk.GSPO(0.01), reduction="seq-mean-token-mean"),
        run_mask(target, *tokens),
        run_drift(target, *tokens),
        *run_correction(target, *tokens[:2], tokens[3], level="geometric", high=1.0),
        *run_gae(target, top, old_top),
        *run_value_loss(target, *tokens, clip=0.2),
        *run_token(target, *logits, entropy=True),
        *run_linear(target, head, token_ids),
        *run_divergence(target, head, head[:2], metric="jsd", reduction="token-mean"),
        rk.topk_divergence(top.to(target.device), old_top.to(target.device), backend=target.backend),
    ]
