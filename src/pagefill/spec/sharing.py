"""What the host knows of whether a call may read a shared prefix once. planner/stages/groups.py finds it."""

from pagefill.spec.problem import Problem

MAX_SHARING_BYTES = 2**26
"""Of scratch, for the partial results of the requests that share."""


def why_no_sharing(problem: Problem) -> str | None:
    """For the direct path. None if the planner is to look."""
    reasons = {
        "key_indices take the table's place": problem.key_count is not None,
        "the batch has no page table": problem.form == "varlen" or problem.cache.pages == 0,
        "invariant=True": problem.features.invariant,
        "a window lets requests see different keys": problem.masking.windowed,
        f"{problem.rule} lets requests see different keys": problem.rule in ("mask", "key_ranges"),
        "ALiBi gives each request other biases": problem.features.alibi,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def max_shared_tokens(problem: Problem) -> int:
    """How many tokens' partial results there is room for."""
    token_bytes = 4 * (problem.cache.value_size + 1) * problem.q_heads
    return 0 if why_no_sharing(problem) else MAX_SHARING_BYTES // token_bytes
