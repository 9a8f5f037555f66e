"""Short convolutions, the delta rule and Mamba2 on a packed row, through the functions that the model would call.

Each family of Transformers has its own copy of these functions, under the same names. They choose between a fast kernel
and plain torch. A layer hands them the forward's keywords, also when it runs again under checkpointing, so the row
reaches them as one more keyword. A layer of any other kind leaks between sequences, which the trial finds.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from rlkernels.models.layers.attention import RECURRENT_ROW, Row
from rlkernels.models.layers.held import HeldStates
from rlkernels.models.layouts import Unsupported
from rlkernels.ops.tree.recurrence import Offsets, Scan, TreeConvolution, TreeScan
from rlkernels.ops.tree.segments import chains_of, entry

CONVOLUTION = "causal_conv1d_forward"
# In the Transformers that verl and vLLM pin, a layer with a delta rule holds its functions, and hands them no keywords.
FUNCTIONS_OF_A_LAYER = {"causal_conv1d_fn", "chunk_gated_delta_rule"}
# The backward of the delta rule in plain torch copies a whole sequence for each chunk of it.
_LONGEST_SCAN_ON_A_CPU = 256


class RecurrentRow:
    """A row, with the states that it starts from, and those that it leaves if it is a trunk."""

    def __init__(self, row: Row, held: HeldStates) -> None:
        chains = chains_of(row.positions)
        exits = [position - 1 - row.n_ancestors for position in held.exits]
        self._row, self._held = row, held
        self._entries = {chain.position for chain in chains if chain.origin < entry(0)}
        self._convolution = functools.cache(functools.partial(TreeConvolution, chains, exits))
        self._scan = functools.cache(functools.partial(TreeScan, chains, exits))
        self._takes_offsets: dict[Hashable, bool] = {}
        # A scan's function is not told its layer, so we know it by the convolution that comes just before it.
        self._last_convolved: nn.Module | None = None

    def convolve(self, layer: nn.Module, convolve: Callable[[Tensor], Tensor], inputs: Tensor, reach: int) -> Tensor:
        self._row.enter(layer, len(inputs))
        self._last_convolved = layer
        entries = self._held_states((layer, "inputs"))
        output, exits = self._convolution(reach, inputs.device)(convolve, inputs, entries)
        return self._held.leave((layer, "inputs"), exits, output)

    def scan(self, scan: Scan, inputs: list[Tensor], packs: bool) -> Tensor:
        """From `[1, N, ...]` to `[1, N, ...]`."""
        layer, self._last_convolved, device = self._last_convolved, None, inputs[0].device
        n_tokens = len(self._row.positions)
        if layer is None or any(each.shape[:2] != (1, n_tokens) for each in inputs):
            raise Unsupported("its recurrent layers are of a kind that we do not know")
        longest = _LONGEST_SCAN_ON_A_CPU if device.type == "cpu" else n_tokens
        entries = self._held_states((layer, "state"))
        output, exits = self._scan(packs, longest, device)(scan, [each.squeeze(0) for each in inputs], entries)
        return self._held.leave((layer, "state"), exits, output)[None]

    def takes_offsets(self, function: Hashable, scan: Scan, inputs: list[Tensor]) -> bool:
        """Only flash-linear-attention does. Plain torch refuses them or, in some versions, silently ignores them."""
        key = function, inputs[0].device
        if key not in self._takes_offsets:
            on_host = torch.arange(3, device="cpu")
            offsets = Offsets(on_host.to(inputs[0].device, non_blocking=True), on_host)
            try:
                with torch.no_grad():
                    _, finals = scan([torch.cat([each[:, :1]] * 2, 1) for each in inputs], None, True, offsets)
            except ValueError:
                finals = None
            self._takes_offsets[key] = finals is not None and len(finals) == 2
        return self._takes_offsets[key]

    def _held_states(self, name: Hashable) -> dict[int, Tensor]:
        return {entry(position): self._held.by_position[position][name] for position in self._entries}


def _convolution(
    own: Callable[..., Any], row: RecurrentRow, conv1d: Any, states: Tensor, cache: Any, *args: Any, **keywords: Any
) -> Tensor:
    """On `[1, channels, N]`."""
    if cache is not None:
        raise Unsupported("it keeps a cache that nobody asked for")

    def convolve(inputs: Tensor) -> Tensor:
        return own(conv1d, inputs[None].mT, None, *args, **keywords).squeeze(0).T

    reach = (conv1d.weight.shape[-1] - 1) * keywords.get("dilation", 1)
    return row.convolve(conv1d, convolve, states.squeeze(0).T, reach)[None].mT


def _delta_rule(
    own: Callable[..., Any],
    row: RecurrentRow,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    **keywords: Any,
) -> tuple[Tensor, None]:
    def scan(
        inputs: list[Tensor], initial: Tensor | None, returns_final: bool, offsets: Offsets | None
    ) -> tuple[Tensor, Tensor | None]:
        ours: dict[str, Any] = {"initial_state": initial, "output_final_state": returns_final}
        if offsets:
            ours |= {"cu_seqlens": offsets.on_device, "cu_seqlens_cpu": offsets.on_host}
        query, key, value, g, beta = inputs
        return own(query, key, value, g=g, beta=beta, **keywords | ours)

    inputs = [query, key, value, g, beta]
    return row.scan(scan, inputs, row.takes_offsets(own, scan, inputs)), None


def _mamba2(
    own: Callable[..., Any],
    row: RecurrentRow,
    states: Tensor,
    dt: Tensor,
    decay: Tensor,
    b: Tensor,
    c: Tensor,
    **keywords: Any,
) -> Tensor:
    """Its kernel takes one initial state for each row of a batch, and so no packed sequences that have their own."""

    def scan(
        inputs: list[Tensor], initial: Tensor | None, returns_final: bool, offsets: Offsets | None
    ) -> tuple[Tensor, Tensor | None]:
        states, dt, b, c = inputs
        ours = {"initial_states": initial, "return_final_states": returns_final}
        result = own(states, dt, decay, b, c, **keywords | ours)
        return result if returns_final else (result, None)

    return row.scan(scan, [states, dt, b, c], packs=False)


def _declined(*_: Any, **__: Any) -> None:
    """As when the fused kernel is not installed. The layer then calls its convolution and its scan."""


# What runs on a row in the place of each function. Kimi's delta attention differs only in the shape of its decay.
ON_A_ROW: dict[str, Callable[..., Any]] = {
    CONVOLUTION: _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba2_split_conv1d_scan_combined": _declined,
}


def follow_row(name: str, own: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Stands for the family's function of this name."""
    if RECURRENT_ROW not in keywords:
        return own(*args, **keywords)
    return _on_row(name, own, args, keywords)


@torch.compiler.disable
def _on_row(name: str, own: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    others = {key: value for key, value in keywords.items() if key != RECURRENT_ROW}
    return ON_A_ROW[name](own, keywords[RECURRENT_ROW], *args, **others)


def follow_row_in_layer(layer: Any, forward: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Stands for the `forward` of a layer that has `FUNCTIONS_OF_A_LAYER`."""
    if (row := keywords.pop(RECURRENT_ROW, None)) is None:
        return forward(layer, *args, **keywords)
    kernel, delta_rule = layer.causal_conv1d_fn, layer.chunk_gated_delta_rule

    @torch.compiler.disable
    def convolution(x: Tensor, **settings: Any) -> Tensor:
        def own(conv1d: nn.Conv1d, states: Tensor, _cache: None) -> Tensor:
            return (
                kernel(x=states, **settings) if kernel else nn.functional.silu(conv1d(states)[..., : states.shape[-1]])
            )

        return _convolution(own, row, layer.conv1d, x, None)

    @torch.compiler.disable
    def scan(*inputs: Any, **settings: Any) -> tuple[Tensor, None]:
        return _delta_rule(delta_rule, row, *inputs, **settings)

    layer.causal_conv1d_fn, layer.chunk_gated_delta_rule = convolution, scan
    try:
        return forward(layer, *args, **keywords)
    finally:
        layer.causal_conv1d_fn, layer.chunk_gated_delta_rule = kernel, delta_rule
