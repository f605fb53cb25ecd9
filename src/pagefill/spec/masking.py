"""The options that say which keys a query sees."""

from typing import NamedTuple

from pagefill.errors import refusal, require_flag, require_integer, shown
from pagefill.spec.table import Rule

FAR = 2**30
"""More than any request's length. Kernels add it to a position without leaving 32 bits."""


class Masking(NamedTuple):
    """A query at p sees key j when `rule(i, j) and (p - left <= j <= p + right or j < sink_tokens)`.

    The rule is the batch's own if it has one (`causal` is then False), else `j <= p` if `causal`, else true.
    An unbounded side is `FAR`.
    """

    causal: bool
    left: int
    right: int
    sink_tokens: int

    @property
    def windowed(self) -> bool:
        return self.left < FAR or self.right < FAR


def describe_masking(causal: bool, window: tuple[int, int] | None, sink_tokens: int, rule: Rule) -> Masking:
    """Check the options. Sets of options that mean the same come out equal, and so share plans and builds."""
    causal = require_flag("causal", causal) and rule == "none"
    sinks = min(require_integer("sink_tokens", sink_tokens, 0), FAR)
    if window is None:
        return Masking(causal, FAR, FAR, 0)
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise refusal("window", shown(window), "(left, right), each a count of keys or -1 for no bound")
    left, right = (require_integer(f"window[{side}]", window[side], -1) for side in (0, 1))
    left = FAR if left == -1 else min(left, FAR)
    right = FAR if right == -1 or causal else min(right, FAR)
    return Masking(causal, left, right, sinks if left < FAR or right < FAR else 0)
