"""What we know of each model: the best layout that is exact for it, why no better one is, and what its head does."""

import logging
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import nn

from rlkernels.models import attachments, head, trials, wrappers
from rlkernels.models.distributed.ranks import Ranks
from rlkernels.models.distributed.sharding import deepspeed
from rlkernels.models.layouts import (
    NO_LIMIT,
    Contradiction,
    DrewRandomNumbers,
    HeadChanged,
    Layout,
    Limit,
    Unsupported,
    lowest,
)
from rlkernels.models.run import Runner, Setup
from rlkernels.models.states import StateReader

_IS_RANDOM = "it draws random numbers, as dropout does"
_SETTINGS_OF_PEFT, _NUMBERS = ("_active_adapter", "_disable_adapters"), (bool, int, float)
_logger = logging.getLogger("rlkernels.integrations.transformers")
_probes: WeakKeyDictionary[nn.Module, "Probe"] = WeakKeyDictionary()


@dataclass
class Capabilities:
    """Of a model in one state, such as in training mode under autocast."""

    proved: Layout = Layout.ALONE  # on the sample
    limit: Limit = NO_LIMIT
    is_random: bool = False
    tolerance: float = 0.0
    shortest_chunk: float = math.inf  # of attention that is confined to chunks
    takes_varlen: bool = False
    altering_hooks: set[int] = field(default_factory=set)
    # For each layout, the longest sequence and the largest call that have been compared on a real batch.
    compared: dict[Layout, tuple[int, int]] = field(default_factory=dict)

    def restrict(self, layout: Layout, reason: str) -> None:
        self.limit = lowest(self.limit, Limit(layout, reason))

    @contextmanager
    def guard(self, runner: Runner) -> Iterator[None]:
        """Around every call. It notices what only some tokens set off, and so no sample can show."""
        model, layout, before = runner.setup.model, runner.setup.layout, self.altering_hooks.copy()
        # Another thread may draw too, and a step that has begun must not fail for that.
        must_be_quiet = layout >= Layout.SHARED and not runner.changed_gradients
        devices = wrappers.accelerators(model, runner.batch.device) if must_be_quiet else []
        random_state = wrappers.random_state(devices)
        with attachments.watching(attachments.forward_hooks(model), self.altering_hooks, layout == Layout.ALONE):
            yield
        if new := self.altering_hooks - before:
            if layout > Layout.ALONE or not runner.changed_gradients or new & attachments.hooks_on_logits(model):
                raise Contradiction("a hook has begun to change what passes through it")
        elif must_be_quiet and wrappers.random_state(devices) != random_state:
            raise DrewRandomNumbers(_IS_RANDOM)


class Probe:
    """There is one for each model. It holds no reference to the model, and the model none to it."""

    @classmethod
    def of(cls, model: nn.Module) -> "Probe":
        inner = wrappers.causal_lm(model)
        return _probes.setdefault(inner, cls(type(inner).__name__))

    def __init__(self, name: str) -> None:
        self.lock = threading.RLock()  # calls alter the model while they run, so threads take turns
        self.has_aligned_anchor = False
        self._name = name
        self._logged: set[str] = set()
        self._by_state: dict[tuple[int, frozenset[str]], Capabilities] = {}
        self._tap = head.HeadTap()
        self._transforms: dict[tuple[int, ...], head.Transform | str] = {}

    def log_once(self, level: int, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            _logger.log(level, "%s %s", self._name, message)

    def capabilities(
        self, model: nn.Module, device: torch.device, inputs: frozenset[str] = frozenset()
    ) -> Capabilities:
        """For batches with further `inputs` of these kinds."""
        return self._by_state.setdefault((_state(model, device), inputs), Capabilities())

    def best_layout(
        self, model: nn.Module, ranks: Ranks, known: Capabilities, device: torch.device, wanted: Layout
    ) -> Limit:
        """Up to what any rank wants. It is the same on every rank."""
        by_rank = ranks.gather((known.proved, known.limit, _attached(model, known), wanted))
        proved, limits, attached, wishes = zip(*by_rank, strict=True)
        known.proved, known.limit = min(proved), min(limits)
        wanted = min(max(wishes), min(attached).layout)
        failure = (
            self._prove(model, ranks, known, device, wanted) if known.proved < min(wanted, known.limit.layout) else ""
        )
        return min(ranks.gather(lowest(known.limit, _attached(model, known), Limit(known.proved, failure))))

    def treats_equal_rows_alike(self, model: nn.Module, device: torch.device) -> bool:
        """As far as `best_layout` has found."""
        known = self.capabilities(model, device)
        return not known.is_random and _attached(model, known) == NO_LIMIT

    def _prove(self, model: nn.Module, ranks: Ranks, known: Capabilities, device: torch.device, wanted: Layout) -> str:
        """Returns the reason if it was stopped by something that may pass, such as a failed allocation."""
        reader = head.Reader(self._tap, None) if wrappers.has_head(model) else StateReader()
        sample = trials.Sample(Setup(model, ranks, Layout.ALONE, reader, known.guard), device)
        try:
            with trials.unasked(model, device, without_noise=False):
                known.is_random, known.tolerance = sample.examine()
            if known.is_random:
                known.restrict(Layout.PACKED, _IS_RANDOM)
            with trials.unasked(model, device, without_noise=known.is_random):
                while known.proved < min(wanted, known.limit.layout):
                    sample.try_layout(Layout(known.proved + 1), known.tolerance)
                    known.proved = Layout(known.proved + 1)
                    if known.proved == Layout.PACKED and sample.row is not None:
                        known.shortest_chunk, known.takes_varlen = sample.row.shortest_chunk, sample.row.takes_varlen
        except Unsupported as verdict:
            known.restrict(min(verdict.at_best, known.proved), str(verdict))
        except DrewRandomNumbers:
            return "random numbers were drawn during its trial"
        except Contradiction:
            pass  # by a hook, which is a limit for as long as it is attached
        except Exception as error:
            return _passing_failure(error, ranks)
        return ""

    def reader(self, model: nn.Module, ranks: Ranks, known: Capabilities, device: torch.device) -> head.Reader:
        """Measures the head if need be. If one rank must use the model's own logits, all do."""
        wrappers.check_head(model)
        key = _head_key(model)
        reason = None if key else "its head is not a plain nn.Linear"
        if known.altering_hooks and known.altering_hooks & attachments.hooks_on_logits(model):
            reason = "a hook changes its logits"
        reason = ranks.first(reason)
        if reason is None and ranks.any(key not in self._transforms):
            reason = self._measure(model, ranks, device)
        if reason is None:
            transform = self._transforms[key]
            reason = ranks.first(transform if isinstance(transform, str) else None)
        if reason is None:
            assert isinstance(transform, head.Transform)
            return head.Reader(self._tap, transform)
        self.log_once(logging.WARNING, f"is scored from its own logits, which takes more memory: {reason}")
        return head.Reader(self._tap, None)

    def _measure(self, model: nn.Module, ranks: Ranks, device: torch.device) -> str | None:
        """Returns the reason if it was stopped by something that may pass."""
        try:
            with trials.unasked(model, device, without_noise=True), ranks.together():
                self._transforms[_head_key(model)] = head.measure(model, self._tap, device)
        except Exception as error:
            return _passing_failure(error, ranks)
        return None

    def learn(self, model: nn.Module, known: Capabilities, contradiction: Contradiction, is_repeated: bool) -> None:
        """`is_repeated` if the same batch has raised one of this kind before."""
        if isinstance(contradiction, Unsupported):
            known.restrict(contradiction.at_best, str(contradiction))
        elif isinstance(contradiction, DrewRandomNumbers) and is_repeated:  # once may have been another thread
            known.restrict(Layout.PACKED, _IS_RANDOM)
            known.is_random = True
        elif isinstance(contradiction, HeadChanged) and is_repeated:
            self._transforms[_head_key(model)] = "what it does to its logits depends on its input"
        elif isinstance(contradiction, HeadChanged):
            self._transforms.pop(_head_key(model), None)


def _attached(model: nn.Module, known: Capabilities) -> Limit:
    """The limit that comes from code which a comparison cannot vouch for."""
    for hook in attachments.forward_hooks(model):
        if hook.id in known.altering_hooks:
            return Limit(Layout.ALONE, f"the hook {attachments.name_of(hook.function)} sees a whole row and changes it")
    if name := attachments.backward_hook(model):
        return Limit(Layout.ALONE, f"the backward hook {name} sees a whole row")
    if name := attachments.foreign_code(model, only_trained=True):
        return Limit(Layout.ALONE, f"{name} trains, and nothing can show that it will treat each token by itself")
    if known.is_random and (name := attachments.foreign_code(model)):
        return Limit(Layout.ALONE, f"it is random, so nothing can show that {name} treats each token by itself")
    if name := attachments.unproved_adapter(model):
        return Limit(Layout.PADDED, f"its adapter ({name}) reads whole rows")
    return NO_LIMIT


def _head_key(model: nn.Module) -> tuple[int, ...]:
    return tuple(map(id, head.linear_layers(model)))


def _state(model: nn.Module, device: torch.device) -> int:
    """What may change between two calls, and with it the verdict. Of a rate such as dropout's, only 0 matters."""
    inner = wrappers.causal_lm(model)
    state: list[object] = [device, inner.config.get_text_config()._attn_implementation]
    state += torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type), trials.uses_tf32(device)
    state += [frozenset(weight.dtype for weight in inner.parameters()), *map(type, wrappers.around(model))]
    configs = {id(config): config for module in inner.modules() if (config := vars(module).get("config")) is not None}
    for holder in (*inner.modules(), *configs.values()):
        settings = getattr(holder, "__dict__", {})
        state += type(holder), repr([*map(settings.get, _SETTINGS_OF_PEFT)]), "forward" in settings
        numbers = (name for name, value in settings.items() if type(value) in _NUMBERS and value)
        state += [name for name in numbers if name[0] != "_" and name not in deepspeed.COUNTERS]
    return hash(tuple(state))


def _passing_failure(error: Exception, ranks: Ranks) -> str:
    """Why a trial could not run this time. The error is raised instead if the real call could not succeed either."""
    if isinstance(error, (torch.OutOfMemoryError, wrappers.NoLogits)) or ranks.sharding.is_out_of_step:
        raise error
    first_line = str(error).partition("\n")[0]
    return f"it failed on a sample ({type(error).__name__}: {first_line:.200})"
