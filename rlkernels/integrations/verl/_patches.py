"""Everything that is replaced in verl, because verl has no registry for it. docs/verl.md has the list."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import ModuleType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from rlkernels._checks import check_choice, check_flag
from rlkernels._files.extras import require
from rlkernels.integrations.verl._anchor import settle_anchor
from rlkernels.ops.head.token_logprobs import token_logprobs
from rlkernels.ops.rollouts.gae import gae

_engines: WeakSet[Any] = WeakSet()
_own_forwards: dict[type, Any] = {}  # as Transformers has them


class Swap(ExitStack):
    """Changes to verl, which `undo()` or the end of a `with` block takes back."""

    def replace(self, owner: object, name: str, value: object) -> None:
        self.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, value)

    def replace_everywhere(self, home: ModuleType, name: str, value: object) -> None:
        """For a function that is imported by name. Undoing it also reaches the modules that are imported meanwhile."""
        stock = getattr(home, name)
        _rebind(name, stock, value)
        self.callback(_rebind, name, value, stock)

    def undo(self) -> None:
        self.close()


def _rebind(name: str, old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        # Plain attribute access would wake lazily loaded modules.
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")
            if namespace.get(name) is old:
                namespace[name] = new


def rewritten_classes(model: nn.Module) -> set[type]:
    """verl rewrites families such as Qwen-VL, around a row and sequence boundaries that it prepares itself."""
    return {kind for kind, forward in _forwards(model).items() if forward.__module__.startswith("verl.models.")}


def _forwards(model: nn.Module) -> dict[type, Any]:
    kinds = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
    return {kind: vars(kind)["forward"] for kind in kinds if "forward" in vars(kind)}


def noting_own_forwards() -> Swap:
    """Around the building of a model, during which verl rewrites its classes for the whole process."""
    from verl.workers.engine.fsdp import transformer_impl

    stock = transformer_impl.apply_monkey_patch

    def apply_monkey_patch(model: Any, **options: Any) -> None:
        rewritten = rewritten_classes(model)
        _own_forwards.update({kind: forward for kind, forward in _forwards(model).items() if kind not in rewritten})
        # verl's rewrite of Qwen3.5 calls functions that the layers of a newer Transformers no longer hold.
        is_qwen3_5 = model.config.model_type.startswith("qwen3_5")
        if not is_qwen3_5 or any("chunk_gated_delta_rule" in vars(module) for module in model.modules()):
            stock(model=model, **options)

    swap = Swap()
    swap.replace(transformer_impl, "apply_monkey_patch", apply_monkey_patch)
    return swap


def with_own_forwards(model: nn.Module) -> Swap:
    """Takes verl's rewrites back, unless another engine, such as a critic's, made them before we could look."""
    swap = Swap()
    if (rewritten := rewritten_classes(model)) <= _own_forwards.keys():
        for kind in rewritten:
            swap.replace(kind, "forward", _own_forwards[kind])
    return swap


def settle_anchor_at_launch() -> None:
    """Shows `settle_anchor` the config of each run, of which a loss sees only the actor's part.

    Each of verl's launchers calls one or both of these functions on the whole config, before it builds a worker.
    """
    from verl.utils import validate_config
    from verl.utils.device import auto_set_device

    for stock in (auto_set_device, validate_config):
        _rebind(stock.__name__, stock, _settling_the_anchor(stock))


def _settling_the_anchor(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def wrapper(config: Any, *args: Any, **options: Any) -> None:
        settle_anchor(config)
        stock(config, *args, **options)

    return wrapper


def use_fused_engine(record_dir: str | os.PathLike[str] | None = None, *, score_all: bool | None = None) -> Swap:
    """Makes verl build our subclass of its FSDP engine for the actor and the reference, throughout this process.

    Call it in each worker before the engines are built, as from a module that `model.external_lib` names. A critic
    keeps verl's engine. The result has `undo()` and is a context manager.

    Args:
        record_dir: a folder that all the nodes share, for `rlkernels drift`. The default is the variable
            RLKERNELS_RECORD_DIR, or no recording. Each optimiser step is one update. The count of updates is saved in
            the `extra` part of verl's checkpoints, so a resumed run goes on from there.
        score_all: False does not run the rollouts that can give no gradient. The gradient stays the same, and the
            metrics, which are then means over a rank's tokens, leave them out. A rank that has no other rollouts
            still scores them. The default is the variable RLKERNELS_SCORE_ALL, `true` or `false`, or else True.

    The engine takes padded and padding-free batches, and one temperature for the batch or one for each sample. It
    never holds the logits, so `entropy_checkpointing` and `entropy_from_logits_with_chunking` are not needed. A rollout
    whose advantages are all 0 gets no backward, unless there is `use_kl_loss`, `entropy_coeff`, distillation, or a loss
    that has a gradient without an advantage, such as DRO.

    Some losses depend on which rollouts share a micro-batch: `clip_cov`, `kl_cov`, `geo_mean`, `bypass_mode` with
    `rollout_is_batch_normalize`, `seq-mean-token-sum-norm` without `loss_scale_factor`, and perhaps any that is
    neither verl's nor ours. Such a loss gets verl's own micro-batches. If a plan of the whole mini-batch would run
    under three quarters of their tokens, or if padding them could exceed the budget, it gets their scores from a
    forward pass of that plan, and a second pass takes the gradient through the model. Otherwise they run one by one.

    The figures under `actor/drift/` are measured from `old_log_probs`, over all the live tokens of a training step:
    every micro-batch, mini-batch, epoch and rank. Counts are totals, and maxima and quantiles are exact. They say what
    DPPO and PPO would each do, with your thresholds for the one that you train with and the defaults otherwise. A
    figure with no token to describe is left out.
    """
    require("verl")
    from verl.utils import tensordict_utils
    from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead

    from rlkernels.integrations.verl._batches import GroupSampler
    from rlkernels.integrations.verl._engine import EPOCH, FusedEngine

    record_dir = record_dir or os.environ.get("RLKERNELS_RECORD_DIR") or None
    if score_all is None:
        setting = os.environ.get("RLKERNELS_SCORE_ALL", "true").lower()
        check_choice("RLKERNELS_SCORE_ALL", setting, ("true", "false"))
        score_all = setting == "true"
    check_flag("score_all", score_all)
    stock_new, stock_iterator = EngineRegistry.new, tensordict_utils.make_iterator

    def new(model_type: str, backend: str, *args: Any, **configs: Any) -> Any:
        if model_type != "language_model":  # a critic has no head to replace
            return stock_new(model_type, backend, *args, **configs)
        if (stock := EngineRegistry.get_engine_cls(model_type, backend)) is not FSDPEngineWithLMHead:
            raise ValueError(
                f"rlkernels' engine covers verl's own fsdp and fsdp2 strategies, not strategy={backend} "
                f"({stock.__name__}); the rlkernels_* loss modes work without it"
            )
        _engines.add(engine := FusedEngine(*args, record_dir=record_dir, score_all=score_all, **configs))
        return engine

    def make_iterator(
        data: Any, mini_batch_size: int, epochs: int, seed: int | None = None, dataloader_kwargs: Any = None
    ) -> Iterator[Any]:
        """Shuffles whole groups, and tells each mini-batch its epoch, which verl keeps from its engine."""
        options = dataloader_kwargs or {}
        # A worker draws the first mini-batch once its engine is in training mode.
        is_ours = any(engine.mode == "train" for engine in _engines)
        if is_ours and options.get("shuffle") and "uid" in data and mini_batch_size < len(data):
            options = options | {"shuffle": False, "sampler": GroupSampler(tensordict_utils.get(data, "uid"), seed)}
        for index, mini_batch in enumerate(stock_iterator(data, mini_batch_size, epochs, seed, options)):
            tensordict_utils.assign_non_tensor(mini_batch, **{EPOCH: 1 + index * mini_batch_size // len(data)})
            yield mini_batch

    swap = Swap()
    swap.replace(EngineRegistry, "new", staticmethod(new))
    swap.replace(tensordict_utils, "make_iterator", make_iterator)
    return swap


def use_fused_logprobs() -> Swap:
    """Makes verl take its log-probs and entropy from `token_logprobs`, throughout this process.

    It is for runs that must keep verl's own engine. It replaces `logprobs_from_logits`, `entropy_from_logits` and
    `entropy_from_logits_with_chunking` in every module that holds them. verl's Megatron engine and `use_fused_kernels`
    do not use these functions.

    The results are float32, also for bf16 logits. Unlike verl's, the backward pass overwrites the logits only if the
    caller passes `inplace_backward=True`.

    Call it in each worker before the engine is built, as from a module that `model.external_lib` names. The result has
    `undo()` and is a context manager.
    """
    require("verl")
    from verl.utils import torch_functional

    swap = Swap()
    swap.replace_everywhere(torch_functional, "logprobs_from_logits", _logprobs)
    swap.replace_everywhere(torch_functional, "entropy_from_logits", _entropy)
    swap.replace_everywhere(torch_functional, "entropy_from_logits_with_chunking", _chunked_entropy)
    return swap


def _logprobs(logits: Tensor, labels: Tensor, inplace_backward: bool = False) -> Tensor:
    # verl's default is True, but its prefix grouper leaves it so and then takes the entropy of the same logits.
    return token_logprobs(logits, labels, inplace_backward=inplace_backward).logprobs


def _entropy(logits: Tensor) -> Tensor:
    any_ids = torch.zeros(logits.shape[:-1], dtype=torch.int64, device=logits.device)
    entropy = token_logprobs(logits, any_ids, entropy=True).entropy
    assert entropy is not None
    return entropy


def _chunked_entropy(logits: Tensor, chunk_size: int = 2048) -> Tensor:
    """Chunks bound the size of verl's intermediates, and the kernel has none."""
    return _entropy(logits)


def use_fused_gae() -> Swap:
    """Makes `algorithm.adv_estimator=gae` run our kernel in place of verl's Python loop, throughout this process.

    It gives verl's whitened advantages and its returns at every live token. verl's other estimators stay as they are.
    Call it in the process of verl's trainer. The result has `undo()` and is a context manager.
    """
    require("verl")
    from verl.trainer.ppo import core_algos

    swap = Swap()
    # A registered estimator would not do: verl hands those no values of the critic.
    swap.replace(core_algos, "compute_gae_advantage_return", _gae)
    return swap


def _gae(
    token_level_rewards: Tensor, values: Tensor, response_mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    from verl.utils.torch_functional import masked_whiten

    advantages, returns = gae(token_level_rewards, values, response_mask, gamma=gamma, lam=lam)
    return masked_whiten(advantages, response_mask), returns
