"""Random serving batches, which show whether tuning for the named shapes holds for others."""

import math
import random
from collections.abc import Sequence
from typing import TypeVar

from pagefill.bench.setups import Setup

T = TypeVar("T")

# One GPU's query and KV heads in common models, whole and sharded.
_HEADS = ((32, 8), (64, 8), (40, 8), (28, 4), (32, 4), (16, 2), (8, 1), (16, 16))
_PAGE_SIZES = (1, 16, 16, 32, 64, 256)
_BUDGETS = (512, 2048, 4096, 8192)


def draw_batch(seed: int) -> Setup:
    """One step of a scheduler with chunked prefill: its decodes, then prompts until its budget is spent."""
    uniform = random.Random(seed).random  # the one method whose sequence Python promises to keep

    def pick(choices: Sequence[T]) -> T:
        return choices[int(uniform() * len(choices))]

    def length(least: int, most: int) -> int:
        return round(math.exp(math.log(least) + uniform() * math.log(most / least)))

    heads, page_size, budget = pick(_HEADS), pick(_PAGE_SIZES), pick(_BUDGETS)
    longest = length(4096, 65536)
    requests = [(1, length(128, longest)) for _ in range(length(1, 129) - 1)]
    budget -= len(requests)
    while budget:
        new = min(length(32, 8192), budget)
        prefix = length(128, longest) if uniform() < 0.5 else 0
        requests.append((new, prefix + new))
        budget -= new
    return Setup(tuple(requests), *heads, page_size)
