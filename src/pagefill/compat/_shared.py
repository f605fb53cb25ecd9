"""How the translations take their peers' options, and refuse them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import ParamSpec, TypeVar

from pagefill.errors import PagefillError, error_about, refusal, require_number, shown

P = ParamSpec("P")
T = TypeVar("T")


def rename(error: PagefillError, names: Mapping[str, str]) -> None:
    """Give the argument at fault its peer's name. A key of `names` may be one entry, such as "outs[0]"."""
    for ours, theirs in names.items():
        if error.argument == ours.partition("[")[0] and str(error).startswith(ours):
            error.args, error.argument = (theirs + str(error).removeprefix(ours),), theirs
            return


def peer_names(**names: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a function's refusals say the peer's name of an argument, where the core says the keyword."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> T:
            try:
                return function(*arguments, **keywords)
            except PagefillError as error:
                rename(error, names)
                raise

        return call

    return decorate


def refuse_given(**arguments: object) -> None:
    """Refuse the first of a peer's arguments that is switched on: anything but None, False, 0 or ()."""
    for name, value in arguments.items():
        if value is not None and (not isinstance(value, (int, float, tuple)) or value):
            raise error_about(name, f"is {shown(value)}, which pagefill does not support; leave it out")


def refuse_dropout(dropout_p: float) -> None:
    if require_number("dropout_p", dropout_p) != 0:
        raise refusal("dropout_p", dropout_p, "0, since pagefill is for inference")


def window_of(window_size: Sequence[int], max_seqlen_k: object = None) -> tuple[int, int]:
    if not isinstance(window_size, Sequence) or len(window_size) != 2:
        raise refusal("window_size", shown(window_size), "(left, right), each a count of keys or -1")
    left, right = window_size
    # AITER and FlashAttention-2 lift a bound that reaches max_seqlen_k. That shows only on the right, and
    # only for queries that sit before the first key. The left one stays, so that a layer needs one build
    # whatever the lengths.
    if isinstance(max_seqlen_k, int) and isinstance(right, int) and right >= max_seqlen_k:
        right = -1
    return left, right
