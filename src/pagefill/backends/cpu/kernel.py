"""Walks each request in tiles of rows, and each tile in blocks of keys."""

import functools
from collections.abc import Callable, Iterator
from typing import Literal

import torch
from torch.nn.functional import pad

from pagefill.backends.cpu.pool import Pool
from pagefill.backends.cpu.softmax import Merger, Part, explicit, fused
from pagefill.planner.host import CpuPlanner, read_plan
from pagefill.planner.row_mask import RowMask, indices, pieces
from pagefill.planner.validation import Request
from pagefill.spec.batch_state import Stream
from pagefill.spec.cache import dtype_name
from pagefill.spec.option_kinds import Sizes
from pagefill.spec.options import KINDS, Options, score_factor, switches_on
from pagefill.spec.problem import Operands, Problem
from pagefill.spec.scales import spread
from pagefill.spec.table import Table

Method = Literal["fused", "explicit", "invariant"]

# Rows a tile and keys a block. The fused kernel tiles further by itself; the others hold all of these scores.
_TILES: dict[Method, tuple[int, int]] = {
    "fused": (2048, 2048),
    "explicit": (128, 512),
    "invariant": (64, 256),
}
# Where windows or rules cut through blocks, a shorter tile spends less on keys that few of its rows see.
_MASKED_ROWS = 256
_FUSABLE = {"not_causal", "window", "sink_logits", "q_scale", "k_scale", "v_scale", "q_split"}


class CpuKernel:
    def __init__(self, problem: Problem, planner: CpuPlanner) -> None:
        self.problem, self.planner = problem, planner
        # PyTorch's fused kernel knows no option that changes a score.
        fusable = switches_on(problem.features).keys() <= _FUSABLE
        square = problem.cache.head_size == problem.cache.value_size
        self.method: Method = "fused" if fusable and square else "explicit"
        if problem.features.invariant:
            self.method = "invariant"
        self.rows, self.keys = _TILES[self.method]
        if problem.masking.windowed or problem.rule != "none":
            self.rows = min(self.rows, _MASKED_ROWS)

    @property
    def build(self) -> str:
        problem, cache = self.problem, self.problem.cache
        return (
            f"cpu {self.method} {self.rows}x{self.keys} q={dtype_name(problem.q_dtype)} "
            f"kv={dtype_name(cache.dtype)} d={cache.head_size}/{cache.value_size} group={problem.group} "
            f"{cache.layout} page={cache.page_size} {problem.form}"
        )

    def bind(self, table: Table, plan: torch.Tensor, stream: Stream) -> Callable[[Operands], None]:
        return functools.partial(self.run, table, plan)

    @torch.inference_mode()  # `out` may have been made in that mode
    def run(self, table: Table, plan: torch.Tensor, operands: Operands) -> None:
        layer, end = _Layer(self, operands, table), 0
        with torch.autocast("cpu", enabled=False):
            if self.problem.key_count is not None:
                end = int(plan)
                for token in range(end):
                    layer.finish(slice(token, token + 1), layer.indexed_parts(token))
            for request in read_plan(plan) if self.problem.key_count is None else ():
                row_mask = request.row_mask(table, self.problem.masking)
                for rows in pieces(range(request.q_len), self.rows):
                    layer.attend(request, row_mask, rows)
                end = request.q_start + request.q_len
        layer.store(slice(end, None), None)


class _Layer:
    """One call's work."""

    def __init__(self, kernel: CpuKernel, operands: Operands, table: Table) -> None:
        self._kernel, self._operands, self._table = kernel, operands, table
        cache = self._cache = kernel.problem.cache
        self._heads = (cache.heads, kernel.problem.group)
        problem = kernel.problem
        sizes = Sizes(problem.device, len(operands.q), problem.q_heads, table.requests, cache)
        tensors = {
            name: spread(x, shape) if (shape := KINDS[name].shape(sizes)) else x
            for name, x in operands.tensors.items()
        }
        options: Options = operands.options._replace(**tensors)  # type: ignore[arg-type]
        # Scales that are numbers are multiplied first, since q times one alone may overflow.
        self._options = options._replace(scale=score_factor(options))
        self._k = Pool(operands.k, tensors.get("k_scale", 1.0), cache, values=False)
        self._v = Pool(operands.v, 1.0 if options.v_scale is None else options.v_scale, cache, values=True)

        # The fused kernel rounds its result to its inputs' dtype, so it gets 16 bits only if that is final.
        plain = cache.dtype == operands.out.dtype and not operands.tensors and options.v_scale == 1
        final = kernel.method == "fused" and plain
        self._lone_block_dtype = cache.dtype if final else torch.float32

    def attend(self, request: Request, row_mask: RowMask, rows: range) -> None:
        tokens = slice(request.q_start + rows.start, request.q_start + rows.stop)
        walk = self._fixed_parts if self._kernel.method == "invariant" else self._parts
        self.finish(tokens, walk(tokens, request, row_mask, rows))

    def finish(self, tokens: slice, parts: Iterator[Part]) -> None:
        first = next(parts, None)
        if first is None:
            return self.store(tokens, None)
        merger = Merger(first)
        for part in parts:
            merger.add(part)
        if self._options.sink_logits is not None:
            sinks = self._options.sink_logits.reshape(*self._heads, 1)
            merger.add(Part(sinks.new_zeros(()), sinks))
        result = merger.result()
        if self._kernel.method == "invariant":
            result = Part(*(x[:, :, : tokens.stop - tokens.start] for x in result))
        self.store(tokens, result)

    def store(self, tokens: slice, result: Part | None) -> None:
        """Write these rows of `out` and `lse`; without a result, as rows that see no key."""
        out, lse, sinks = self._operands.out, self._operands.lse, self._options.sink_logits
        if result is None:
            out[tokens] = 0
            if lse is not None:
                lse[tokens] = -torch.inf if sinks is None else sinks
        else:
            out[tokens].unflatten(1, self._heads).copy_(result.out.permute(2, 0, 1, 3))
            if lse is not None:
                lse[tokens].unflatten(1, self._heads).copy_(result.lse.permute(2, 0, 1))

    def _queries(self, tokens: slice, dtype: torch.dtype) -> torch.Tensor:
        """Real values `[H, group, rows, D]`."""
        q, scale = self._operands.q[tokens].to(dtype), self._options.q_scale
        if self._options.q_rest is not None:
            q = torch.cat([q, self._options.q_rest[tokens].to(dtype)], -1)
        if isinstance(scale, torch.Tensor):
            q = q * scale[tokens].unsqueeze(-1)
        by_head: torch.Tensor = q.unflatten(1, self._heads).permute(1, 2, 0, 3)
        return by_head if self._kernel.method == "fused" else by_head.contiguous()

    def _parts(self, tokens: slice, request: Request, row_mask: RowMask, rows: range) -> Iterator[Part]:
        """Blocks cut to what the rows see. A key that none of them sees is left out, so it is never read."""
        is_fused = self._kernel.method == "fused"
        options = self._options
        blocks = list(row_mask.blocks(rows, self._kernel.keys))
        q = self._queries(tokens, self._lone_block_dtype if len(blocks) == 1 else torch.float32)
        for keys, shape in blocks:
            visible, bias, seen = None, self._alibi(request, row_mask, rows, keys), None
            if shape == "ragged" or (shape == "triangle" and not is_fused):
                visible = row_mask.visible(rows, keys)
                seen = _seen_columns(visible)
                if seen is not None:
                    if len(seen) == 0:
                        continue
                    visible, bias = visible[:, seen], None if bias is None else bias[..., seen]
            k, v = self._read(request, keys, seen, q.dtype)
            if is_fused:
                yield fused(q, k, v, options.scale, visible, shape == "triangle")
            else:
                yield explicit(q, k, v, options, bias, visible)

    def _fixed_parts(self, tokens: slice, request: Request, row_mask: RowMask, rows: range) -> Iterator[Part]:
        """Blocks of one shape at absolute positions, filled out with zeros, so a row's sums never vary."""
        width, spare_rows = self._kernel.keys, self._kernel.rows - len(rows)
        q = pad(self._queries(tokens, torch.float32), (0, 0, 0, spare_rows))
        spans = row_mask.spans(rows)
        for start in sorted({n for span in spans for n in range(span[0] // width * width, span.stop, width)}):
            keys = range(start, min(start + width, request.kv_len))
            visible, bias = row_mask.visible(rows, keys), self._alibi(request, row_mask, rows, keys)
            seen = visible.any(0).nonzero().flatten()
            if len(seen) == 0:
                continue
            k, v = (
                x.new_zeros(len(x), width, x.shape[2]).index_copy_(1, seen, x)
                for x in self._read(request, keys, seen, q.dtype)
            )
            spare = (0, width - len(keys), 0, spare_rows)
            visible, bias = pad(visible, spare), None if bias is None else pad(bias, spare)
            yield explicit(q, k, v, self._options, bias, visible)

    def indexed_parts(self, token: int) -> Iterator[Part]:
        """Blocks of a token's `key_indices`. Where there is no key, another is read and then left out."""
        assert self._options.key_indices is not None
        q, heads = self._queries(slice(token, token + 1), torch.float32), indices(range(self._cache.heads))
        for slots in torch.atleast_2d(self._options.key_indices[token]).long().split(self._kernel.keys, 1):
            if (visible := slots >= 0).any():
                place = slots.where(visible, slots.max()).flatten()
                page, row = place // self._cache.page_size, place % self._cache.page_size
                k, v = (
                    pool.read(page, row, q.dtype)
                    .unflatten(1, slots.shape)[heads, heads % len(slots)]
                    .where(visible[..., None], 0)
                    for pool in (self._k, self._v)
                )
                yield explicit(q, k, v, self._options, None, visible[:, None, None])

    def _read(
        self, request: Request, keys: range, columns: torch.Tensor | None, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """K and V of `keys`, or of those of them that `columns` picks."""
        page: torch.Tensor | slice
        row: torch.Tensor | int
        if columns is None and self._table.form == "varlen":
            page, row = slice(request.start + keys.start, request.start + keys.stop), 0
        else:
            picked = indices(keys) if columns is None else keys.start + columns
            page, row = request.locate(self._table, picked, self._cache.page_size)
        return self._k.read(page, row, dtype), self._v.read(page, row, dtype)

    def _alibi(self, request: Request, row_mask: RowMask, rows: range, keys: range) -> torch.Tensor | None:
        if self._options.alibi_slopes is None:
            return None
        slopes = self._options.alibi_slopes[request.number].reshape(*self._heads, 1, 1)
        return -slopes * row_mask.offsets(rows, keys).abs_()


def _seen_columns(visible: torch.Tensor) -> torch.Tensor | None:
    """Which columns some row sees, or None if all are seen."""
    seen = visible.any(0)
    return None if seen.all() else seen.nonzero().flatten()
