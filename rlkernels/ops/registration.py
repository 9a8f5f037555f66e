"""Makes an op's autograd Function, custom op and fake from its forward and its backward.

A forward takes two named tuples: its tensors, of which the first sets the device, and its options. An eager call goes
straight to it, because the dispatch of a custom op costs as much as a small kernel. A traced call goes through the
custom op, and there each float of the options arrives as a float64 tensor on that device.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad

from rlkernels.ops import torch_private
from rlkernels.ops.arguments import readable
from rlkernels.ops.schema import Record

Inputs = TypeVar("Inputs", bound=tuple[Any, ...])
Options = TypeVar("Options", bound=tuple[Any, ...])
Outputs = TypeVar("Outputs")


class Derivative(NamedTuple):
    of: tuple[str, ...]  # fields of the outputs
    by: tuple[str, ...]  # fields of the inputs
    # (inputs, outputs) -> a named tuple of the tensors to keep
    save: Callable[[Any, Any], Any]
    # (saved, options, needed, a gradient or None for each of `of`) -> one for each of `by`. Kernels go through an `Op`.
    backward: Callable[..., Sequence[Tensor | None]]


class Op(Generic[Inputs, Options, Outputs]):
    """`forward` returns a tensor, a named tuple of them, or None if it `mutates` an input.

    `fake` returns the same, uninitialised. An output that is None comes out of a traced call as an empty tensor.
    `syncs` keeps an op out of CUDA graphs, which cannot hold a wait for the host.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[[Inputs, Options], Outputs],
        fake: Callable[[Inputs, Options], Outputs],
        derivative: Derivative | None = None,
        *,
        mutates: str | None = None,
        syncs: bool = False,
    ) -> None:
        self._name, self._forward, self._derivative = name, forward, derivative
        self._attached = (() if derivative is None else derivative.by) + (() if mutates is None else (mutates,))
        inputs, options, self._output_type = get_type_hints(forward).values()
        self._inputs, self._options = Record(inputs), Record(options)
        self._fields = [*self._inputs.fields, *self._options.fields]
        self._output_names: tuple[str, ...] = getattr(self._output_type, "_fields", ())

        arguments = ", ".join(field.declaration(field.name == mutates) for field in self._fields)
        results = ", ".join(["Tensor"] * (len(self._output_names) or mutates is None))
        self._custom_op = torch.library.custom_op(
            f"rlkernels::{name}",
            functools.partial(self._run_flat, forward),
            mutates_args=() if mutates is None else (mutates,),
            schema=f"({arguments}) -> ({results})",
            tags=(torch.Tag.cudagraph_unsafe,) if syncs else (),
        )
        self._custom_op.register_fake(lambda *flat: self._run_flat(fake, *flat))
        if derivative is not None:
            self._custom_op.register_autograd(self._backward_flat, setup_context=self._save_flat)
            methods = {"forward": staticmethod(self._forward_eager), "backward": staticmethod(self._backward_eager)}
            self._function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)

    def __call__(self, inputs: Inputs, options: Options) -> Outputs:
        if torch_private.is_traced():
            return self._traced(inputs, options)
        if torch.jit.is_tracing():
            raise RuntimeError(f"torch.jit.trace cannot record {self._name}; use torch.compile or torch.export")
        if self._derivative is None:
            return self._forward(inputs, options)

        differentiable, requires_grad = [], False
        for name in self._derivative.by:
            differentiable.append(values := getattr(inputs, name))
            if values is not None:
                requires_grad |= values.requires_grad
                if forward_ad.unpack_dual(values).tangent is not None:
                    raise TypeError(f"{name} must not carry a tangent; {self._name} has no forward-mode derivative")
        if not (requires_grad and torch.is_grad_enabled()):
            return self._forward(inputs, options)
        outputs: Outputs = self._function.apply(inputs, options, *differentiable)[-1]
        return outputs

    def _forward_eager(self, ctx: Any, inputs: Inputs, options: Options, *_: Tensor | None) -> tuple[Any, ...]:
        """Autograd gives a history to the tensors that it sees, in place, and passes the named tuple through."""
        outputs = self._forward(inputs, options)
        return *[getattr(outputs, name) for name in self._save(ctx, inputs, options, outputs).of], outputs

    def _backward_eager(self, ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *self._backward(ctx, ctx.needs_input_grad[2:], upstream[:-1])

    def _save(self, ctx: Any, inputs: Inputs, options: Options, outputs: Outputs) -> Derivative:
        assert self._derivative is not None
        saved = self._derivative.save(inputs, outputs)
        ctx.save_for_backward(*saved)
        ctx.saved_type, ctx.options = type(saved), options
        ctx.set_materialize_grads(False)
        return self._derivative

    def _backward(self, ctx: Any, needed: Sequence[bool], upstream: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        assert self._derivative is not None
        if torch.is_grad_enabled():
            raise RuntimeError(f"{self._name} has no second derivative, so create_graph=True is not supported")
        gradients, reached = [], False
        for gradient in upstream:
            gradients.append(None if gradient is None else readable(gradient))
            reached |= gradient is not None
        if not reached:
            return [None] * len(needed)
        return self._derivative.backward(ctx.saved_type(*ctx.saved_tensors), ctx.options, needed, *gradients)

    def _traced(self, inputs: Inputs, options: Options) -> Outputs:
        device = inputs[0].device
        flat = *self._inputs.flatten(inputs, device, self._attached), *self._options.flatten(options, device)
        outputs = self._custom_op(*flat)
        named: Outputs = self._output_type(*outputs) if self._output_names else outputs
        return named

    def _rebuild(self, flat: Sequence[Any]) -> tuple[Inputs, Options]:
        values = iter(flat)
        return self._inputs.rebuild(values), self._options.rebuild(values)

    def _run_flat(self, function: Callable[[Inputs, Options], Any], *flat: Any) -> Any:
        outputs = function(*self._rebuild(flat))
        if not self._output_names:
            return outputs
        return tuple(flat[0].new_empty(0) if output is None else output for output in outputs)

    def _save_flat(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        derivative = self._save(ctx, *self._rebuild(inputs), self._output_type(*output))
        named = zip(self._output_names, output, strict=True)
        ctx.mark_non_differentiable(*(tensor for name, tensor in named if name not in derivative.of))
        ctx.no_gradients = [[None] * len(value) if isinstance(value, list) else None for value in inputs]

    def _backward_flat(self, ctx: Any, *upstream: Tensor | None) -> tuple[Any, ...]:
        assert self._derivative is not None
        names = [field.name for field in self._fields]
        places = [names.index(name) for name in self._derivative.by]
        needed = [ctx.needs_input_grad[place] for place in places]
        used = [upstream[self._output_names.index(name)] for name in self._derivative.of]
        gradients = dict(zip(places, self._backward(ctx, needed, used), strict=True))
        return tuple(gradients.get(place, nothing) for place, nothing in enumerate(ctx.no_gradients))
