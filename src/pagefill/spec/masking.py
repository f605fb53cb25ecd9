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


def check_window(name: str, window: object) -> tuple[int, int]:
    """Its two sides, with `FAR` for no bound."""
    if window is None:
        return FAR, FAR
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise refusal(name, shown(window), "(left, right), each a count of keys or -1 for no bound")
    left, right = (require_integer(f"{name}[{side}]", window[side], -1) for side in (0, 1))
    return FAR if left == -1 else min(left, FAR), FAR if right == -1 else min(right, FAR)


def check_count(name: str, keys: object) -> int:
    return min(require_integer(name, keys, 0), FAR)


def describe_masking(causal: bool, window: tuple[int, int] | None, sink_tokens: int, rule: Rule) -> Masking:
    """Sets of options that mean the same come out equal, and so share plans and builds."""
    causal, sinks = require_flag("causal", causal) and rule == "none", check_count("sink_tokens", sink_tokens)
    left, right = check_window("window", window)
    right = FAR if causal else right
    return Masking(causal, int(left), int(right), int(sinks) if left < FAR or right < FAR else 0)
