"""A head whose backward computes the logits again: four products, for a gradient that is not known in the forward."""

from torch import Tensor

from rlkernels.ops.arguments import result_dtype
from rlkernels.ops.distributed import collectives
from rlkernels.ops.head.head import Gradients, Needed
from rlkernels.ops.head.scoring import Scored
from rlkernels.ops.head.tiled_head import Chunk, TiledHead, scatter_scores


class RecomputingHead(TiledHead):
    def forward(self) -> Scored:
        scored, live, shard = self.zero_scores(), self.live(), self.options.shard
        for chunk in self.chunks(self.rows_to_multiply(live), live):
            scatter_scores(scored, chunk.rows, self.score(chunk))
        return shard.merged(scored, self.head.ids, self.options.transform, self.kernels) if shard else scored

    def backward(self, totals: Tensor, picked: Tensor, upstream: Tensor, needed: Needed) -> Gradients:
        """One sweep over the vocabulary finishes the parameters' gradients, and those of as many hidden states as have
        room for float32 sums. Each further group of hidden states takes another sweep, over its own rows alone.
        """
        (hidden, weight, bias, _), shard = self.head, self.options.shard
        wanted = self.live() & (upstream != 0).any(1)
        chunks = self.chunks(self.rows_to_multiply(wanted), wanted) if self.tiles else []
        # The shards' parts largely cancel, so they are added up before autograd rounds them to half precision.
        hidden_dtype = result_dtype(hidden) if shard else hidden.dtype
        out = Gradients(
            self.kernels.empty(hidden.shape, hidden_dtype, hidden.device).zero_() if needed.hidden else None,
            self._for_parameter(weight if needed.weight else None, chunks),
            self._for_parameter(bias if needed.bias else None, chunks),
        )
        if chunks:
            per_row, group = (totals, picked, upstream), max(1, self.tiling.summed_rows // len(chunks[0].rows))
            n_done = 0
            if needed.weight or needed.bias:
                self._sweep(chunks, group if needed.hidden else 0, out, *per_row)
                n_done = group
            for start in range(n_done, len(chunks) if needed.hidden else 0, group):
                self._sweep(chunks[start : start + group], group, Gradients(out.hidden, None, None), *per_row)
        if shard and out.hidden is not None:
            collectives.all_sum(out.hidden, shard.group)
        return out

    def _for_parameter(self, parameter: Tensor | None, chunks: list[Chunk]) -> Tensor | None:
        if parameter is None:
            return None
        gradient = self.kernels.empty(parameter.shape, parameter.dtype, parameter.device)
        return gradient if chunks else gradient.zero_()

    def _sweep(
        self, chunks: list[Chunk], n_summed: int, out: Gradients, totals: Tensor, picked: Tensor, upstream: Tensor
    ) -> None:
        """The first `n_summed` chunks get their hidden states' gradient."""
        products = self.products
        states = [self.row_state(chunk.rows, totals, picked, upstream[chunk.rows]) for chunk in chunks]
        hidden_sums = [
            products.buffer(f"hidden sum {index}", (len(chunk.rows), self.width), products.sum_dtype)
            for index, chunk in enumerate(chunks[:n_summed])
        ]
        for columns in self.tiles:
            weight, bias = self.parameters(columns)
            weight_sum = None if out.weight is None else self._sum_for("weight sum", out.weight[columns], len(chunks))
            bias_sum = None if out.bias is None else self._sum_for("bias sum", out.bias[columns], len(chunks))
            for index, (chunk, state) in enumerate(zip(chunks, states, strict=True)):
                hidden = self.hidden(chunk)
                sums = Gradients(hidden_sums[index] if index < n_summed else None, weight_sum, bias_sum)
                logits = products.logits(hidden, weight, bias)
                self.add_gradients(logits, columns, state, hidden, weight, sums, first_chunk=index == 0)
            for target, total in ((out.weight, weight_sum), (out.bias, bias_sum)):
                if target is not None and total is not None and target.dtype is not total.dtype:
                    target[columns] = total
        if out.hidden is not None:
            for chunk, total in zip(chunks, hidden_sums, strict=False):
                out.hidden.view(-1, self.width).index_copy_(0, chunk.rows, total.to(out.hidden.dtype))

    def _sum_for(self, name: str, target: Tensor, n_terms: int) -> Tensor:
        in_place = self.products.dtype_of_sum(target.dtype, n_terms) is target.dtype
        return target if in_place else self.products.buffer(name, target.shape, self.products.sum_dtype)
