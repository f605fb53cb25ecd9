"""Chooses the backend, the path and the kernel for a call, from what the host knows."""

import functools
from typing import NamedTuple

from pagefill import backends
from pagefill.backends.base import Kernel
from pagefill.errors import PagefillError
from pagefill.runtime.gather_indices import Route, key_bound, route_for
from pagefill.runtime.gather_path import gathered_problem, is_widened, scratch_bytes, scratch_rows
from pagefill.spec.problem import Problem
from pagefill.spec.table import Table

# When path="auto" gathers.
MIN_ROWS_PER_KEY = 2048
"""Packed query rows that read each key, on average. With fewer, one more pass over the keys is not repaid."""
MIN_ROWS_TO_TRANSPOSE = 8192
"""The same, where all that a copy saves is the kernel's own transposing of V."""
MIN_FAST_RUN = 8
"""Adjacent tokens that the direct path needs to load at full speed."""
MAX_KEYS_PER_TOKEN = 128
"""Capacity for each new token. With more, most keys may belong to requests that have few queries."""
MAX_SCRATCH_BYTES = 2**30


class Setting:
    """What like layers have in common, over all batches. Equal ones are one object, and so hash quickly."""

    def __init__(self, problem: Problem, backend: str, path: str, q_alignment: int) -> None:
        self.problem, self.path, self._q_alignment = problem, path, q_alignment
        self.backend, self.why_backend = backends.choose(backend, problem.device)
        self.v_transposed = backends.load(self.backend).transposes_v(problem)
        """Whether the gather path transposes V."""
        self._gathered: dict[int, Kernel] = {}

    @functools.cached_property
    def direct(self) -> Kernel:
        return backends.load(self.backend).kernel_for(self.problem, self.problem)

    def gathered(self, capacity: int) -> Kernel:
        rows = scratch_rows(capacity)  # which takes a few hundred values in all
        if rows not in self._gathered:
            problem = gathered_problem(self.problem, self._q_alignment, rows, self.v_transposed)
            self._gathered[rows] = backends.load(self.backend).kernel_for(problem, self.problem)
        return self._gathered[rows]


setting_for = functools.lru_cache(maxsize=1024)(Setting)


class Choice(NamedTuple):
    why: str
    kernel: Kernel
    route: Route | None
    """None on the direct path."""

    @property
    def path(self) -> str:
        return "direct" if self.route is None else "gather"


def choose(setting: Setting, table: Table, tokens: int) -> Choice:
    """A forced path runs or is refused. `auto` takes its second choice if the backend refuses its first."""
    if setting.path != "auto":
        return _on_path(setting, table, setting.path == "gather", f"path={setting.path!r} was asked for")
    gathers, why = prefers_gather(setting.problem, table, tokens, setting.v_transposed)
    try:
        return _on_path(setting, table, gathers, why)
    except PagefillError as first:
        try:
            return _on_path(setting, table, not gathers, f"the other path is refused ({first})")
        except PagefillError:
            raise first from None


def prefers_gather(problem: Problem, table: Table, tokens: int, v_transposed: bool) -> tuple[bool, str]:
    """The rule of path="auto", and its reason."""
    if problem.device.type == "cpu":
        return False, "the CPU gains nothing from a copy"
    if 0 < problem.adjacent_keys < MIN_FAST_RUN:
        min_rows, cost = MIN_ROWS_PER_KEY, f"the cache lies in runs of {problem.adjacent_keys}"
    elif is_widened(problem):
        min_rows, cost = MIN_ROWS_PER_KEY, "the cache needs widening"
    elif v_transposed:
        min_rows, cost = MIN_ROWS_TO_TRANSPOSE, "V needs transposing for FP8 products"
    else:
        return False, "the cache loads at full speed as it lies"
    if problem.invariant:
        return False, "with invariant=True the path does not follow the batch"
    if problem.masking.windowed or problem.rule == "key_ranges":
        return False, "a gather would copy keys that no query sees"
    if tokens * problem.group < min_rows * table.requests:
        return False, "too few query rows read each key to repay a copy"
    if (capacity := key_bound(table, problem.cache)) is None:
        return False, "a gather needs max_kv_tokens"
    if capacity > MAX_KEYS_PER_TOKEN * tokens or scratch_bytes(problem, capacity) > MAX_SCRATCH_BYTES:
        return False, f"a copy of up to {capacity} keys is too large"
    return True, f"many query rows read each key, and {cost}"


def _on_path(setting: Setting, table: Table, gathers: bool, why: str) -> Choice:
    if not gathers:
        return Choice(why, setting.direct, None)
    # A caller's own starts may fall, which would give two requests the same group of a transposed V.
    route = route_for(
        table, setting.problem.cache, setting.problem.device, may_reuse=not setting.v_transposed
    )
    return Choice(why, setting.gathered(route.capacity), route)
