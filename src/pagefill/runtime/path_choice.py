"""Chooses the backend, the path and the kernel for a call, from what the host knows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from pagefill import backends
from pagefill.backends.base import Kernel
from pagefill.jit import recording
from pagefill.runtime.gather_indices import key_bound, route_for
from pagefill.runtime.gather_path import (
    gathered_problem,
    is_widened,
    scratch_rows,
    scratch_shapes,
)
from pagefill.runtime.gather_room import MAX_GATHER_BYTES, sizes_of
from pagefill.spec import mixed_precision
from pagefill.spec.batch_state import Route
from pagefill.spec.mixed_precision import max_distant_keys, why_exact
from pagefill.spec.problem import Packing, Problem
from pagefill.spec.table import Table

# When path="auto" gathers.
MIN_ROWS_PER_KEY = 2048
"""Packed query rows that read each key, on average. With fewer, one more pass over the keys is not repaid."""
MIN_ROWS_TO_TRANSPOSE = 8192
"""The same, where all that a copy saves is the kernel's own transposing of V."""
MIN_MULTIPLICATIONS = 2**35
"""In a layer, masking aside: about 100 us of an H100's. A copy takes the host as long as that to launch."""
MIN_FAST_RUN = 8
"""Adjacent tokens that the direct path needs to load at full speed."""
MAX_KEYS_PER_TOKEN = 128
"""Capacity for each new token. With more, most keys may belong to requests that have few queries."""


class Setting:
    """What like layers have in common, over all batches. Equal ones are one object, and so hash quickly."""

    def __init__(self, problem: Problem, backend: str, path: str, q_alignment: int) -> None:
        self.problem, self.path, self._q_alignment = problem, path, q_alignment
        self.backend, self.why_backend = backends.choose(backend, problem)
        self.v_transposed = backends.load(self.backend).transposes_v(problem)
        """Whether the gather path transposes V."""
        self.prepared: dict[tuple[object, int], Prepared] = {}
        """By the signature of a table on the GPU, and the count of tokens."""
        self._gathered: dict[int, Kernel] = {}
        self._exact = problem._replace(features=problem.features._replace(mixed_precision=False))
        self.why_exact = _why_exact(problem, self.backend, path)
        """None if some batch may take distant keys in 8 bits."""

    @functools.cached_property
    def direct(self) -> Kernel:
        return backends.load(self.backend).kernel_for(self._exact, self._exact)

    @functools.cached_property
    def mixed(self) -> Kernel:
        from pagefill.runtime.mixed_kernel import MixedKernel  # which imports the Hopper backend

        return MixedKernel(self.problem)

    def gathered(self, capacity: int) -> Kernel:
        rows = scratch_rows(capacity)  # which takes a few hundred values in all
        if rows not in self._gathered:
            problem = gathered_problem(self._exact, self._q_alignment, rows, self.v_transposed)
            self._gathered[rows] = backends.load(self.backend).kernel_for(problem, self._exact)
        return self._gathered[rows]


def _why_exact(problem: Problem, backend: str, path: str) -> str | None:
    if not problem.features.mixed_precision:
        return "it was not permitted"
    if backend != "hopper":
        return "only the hopper backend has it"
    return "path='gather' copies the keys as they are" if path == "gather" else why_exact(problem)


setting_for = functools.lru_cache(maxsize=1024)(Setting)


class Choice(NamedTuple):
    why: str
    kernel: Kernel
    route: Route | None
    """None on the direct path."""
    is_mixed: bool = False

    @property
    def path(self) -> str:
        return "direct" if self.route is None else "gather"


class Prepared(NamedTuple):
    """What batches of the same shapes have in common."""

    choice: Choice
    make_plan: Callable[[Table, Packing | None], torch.Tensor]


def choose(setting: Setting, table: Table, tokens: int) -> Choice:
    problem = setting.problem
    gathers, why = setting.path == "gather", f"path={setting.path!r} was asked for"
    if setting.path == "auto":
        gathers, why = prefers_gather(problem, table, tokens, setting.v_transposed)
    if setting.why_exact is None and _may_quantise(problem, table, tokens, gathers):
        return Choice("the first and nearest keys are read in place", setting.mixed, None, is_mixed=True)
    if not gathers:
        return Choice(why, setting.direct, None)
    # A caller's own starts may fall, which would give two requests the same group of a transposed V.
    route = route_for(table, problem.cache, problem.device, may_reuse=not setting.v_transposed)
    return Choice(why, setting.gathered(route.capacity), route)


def _may_quantise(problem: Problem, table: Table, tokens: int, gathers: bool) -> bool:
    """A batch that would gain from a gather gives that up only if its requests are long on average."""
    if problem.device.type == "meta":
        return recording.required().quantises
    least = mixed_precision.COSTS.row * table.requests + tokens // 2 if gathers else 1
    return max_distant_keys(problem, table, tokens) > 0 and (table.max_kv_tokens or least) >= least


def prefers_gather(problem: Problem, table: Table, tokens: int, v_transposed: bool) -> tuple[bool, str]:
    """The rule of path="auto", and its reason."""
    if problem.device.type == "cpu":
        return False, "the CPU gains nothing from a copy"
    if problem.key_count is not None:
        return False, "key_indices are read in place"
    if 0 < problem.adjacent_keys < MIN_FAST_RUN:
        min_rows, cost = MIN_ROWS_PER_KEY, f"the cache lies in runs of {problem.adjacent_keys}"
    elif is_widened(problem):
        min_rows, cost = MIN_ROWS_PER_KEY, "the cache needs widening"
    elif v_transposed:
        min_rows, cost = MIN_ROWS_TO_TRANSPOSE, "V needs transposing for FP8 products"
    else:
        return False, "the cache loads at full speed as it lies"
    if problem.features.invariant:
        return False, "with invariant=True the path does not follow the batch"
    if problem.masking.windowed or problem.rule == "key_ranges":
        return False, "a gather would copy keys that no query sees"
    if problem.device.type == "meta":
        return recording.required().gathers and key_bound(
            table, problem.cache
        ) is not None, "any batch may come"
    if tokens * problem.group < min_rows * table.requests:
        return False, "too few query rows read each key to repay a copy"
    if (capacity := key_bound(table, problem.cache)) is None:
        return False, "a gather needs max_kv_tokens"
    channels = problem.q_heads * (problem.cache.head_size + problem.cache.value_size)
    if tokens * capacity * channels < MIN_MULTIPLICATIONS * table.requests:
        return False, "the layer is too short to repay launching a copy"
    size = sum(sizes_of(scratch_shapes(problem, capacity, table.requests, v_transposed)))
    if capacity > MAX_KEYS_PER_TOKEN * tokens or size > MAX_GATHER_BYTES:
        return False, f"a copy of up to {capacity} keys is too large"
    return True, f"many query rows read each key, and {cost}"
