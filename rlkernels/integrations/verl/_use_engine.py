"""`use_fused_engine`."""

import os
from functools import partial
from typing import Any

from rlkernels._files.extras import require
from rlkernels.integrations.verl._swap import Swap

RECORD_DIR = "RLKERNELS_RECORD_DIR"


def use_fused_engine(record_dir: str | os.PathLike[str] | None = None) -> Swap:
    """Makes verl build our subclass of its FSDP engine for the actor and the reference, throughout this process.

    Call it in each worker before the engines are built, as from a module that `model.external_lib` names. A critic
    keeps verl's engine. The result has `undo()` and is a context manager.

    Args:
        record_dir: a folder that all the nodes share, for `rlkernels drift`. The default is the variable
            RLKERNELS_RECORD_DIR, or no recording. Each optimiser step is one update. The count of updates is saved in
            the `extra` part of verl's checkpoints, so a resumed run goes on from there.

    The engine takes padded and padding-free batches, and one temperature for the batch or one for each sample. It
    gives verl's results up to rounding, and saves work in three ways:

    1. It runs the head only for the tokens of `response_mask`, and never holds the logits. The log-probs and entropy of
       all other tokens are 0. `entropy_checkpointing` and `entropy_from_logits_with_chunking` are not needed.
    2. It runs no padding, whatever `use_remove_padding` says, and runs a prefix that sequences of one micro-batch share
       only once. verl's v1 trainer spreads rollouts over the ranks by length, so with more ranks fewer can share.
    3. It skips the backward pass of a sequence whose advantages are all 0, where the gradient is certain to be 0. That
       rules out `use_kl_loss`, `entropy_coeff`, DRO, `kl_cov`, and any loss that it does not know.

    Only the first applies to multimodal models, under Ulysses sequence parallelism or `pad_to_length`, and to models
    whose layers cannot share a prefix, such as recurrent ones.

    The figures under `actor/drift/` are measured from `old_log_probs`, over all the live tokens of a training step:
    every micro-batch, mini-batch, epoch and rank. Counts are totals, and maxima and quantiles are exact. They say what
    DPPO and PPO would each do, with your thresholds for the one that you train with and the defaults otherwise. A
    figure with no token to describe is left out.
    """
    require("verl")
    from verl.utils import tensordict_utils
    from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead

    from rlkernels.integrations.verl._engine import FusedEngine, with_epochs

    record_dir = record_dir or os.environ.get(RECORD_DIR) or None
    stock_new = EngineRegistry.new

    def new(model_type: str, backend: str, *args: Any, **configs: Any) -> Any:
        if model_type != "language_model":  # a critic has no head to replace
            return stock_new(model_type, backend, *args, **configs)
        if (stock := EngineRegistry.get_engine_cls(model_type, backend)) is not FSDPEngineWithLMHead:
            raise ValueError(
                f"rlkernels' engine covers verl's own fsdp and fsdp2 strategies, not strategy={backend} "
                f"({stock.__name__}); the rlkernels_* loss modes work without it"
            )
        return FusedEngine(*args, record_dir=record_dir, **configs)

    swap = Swap()
    swap.replace(EngineRegistry, "new", staticmethod(new))
    swap.replace(tensordict_utils, "make_iterator", partial(with_epochs, tensordict_utils.make_iterator))
    return swap
