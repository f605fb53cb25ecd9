"""How the translations take their peers' options, and refuse them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, ParamSpec, TypeVar

import numpy as np
import torch

from pagefill.errors import PagefillError, error_about, refusal, require_integer, require_number, shown

P = ParamSpec("P")
T = TypeVar("T")
Window = Sequence[int] | torch.Tensor

_MANUAL = "pagefill's drop-ins lack it, and docs/drop-ins.md lists what they have"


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
            except TypeError as error:  # Python's words stay, since clients probe for keywords by them
                if f"{function.__name__}() got an unexpected keyword argument" in str(error):
                    error.args = (f"{error}; {_MANUAL}",)
                raise

        return call

    return decorate


def missing_name(owner: str, name: str) -> NoReturn:
    """For a `__getattr__`. Clients probe for names, so this is no PagefillError."""
    raise AttributeError(f"{owner} has no attribute {name!r}; {_MANUAL}")


def refuse_given(**arguments: object) -> None:
    """Refuse the first of a peer's arguments that is switched on: anything but None, False, 0 or ()."""
    for name, value in arguments.items():
        if value is not None and (not isinstance(value, (int, float, tuple)) or value):
            raise error_about(name, f"is {shown(value)}, which pagefill does not support; leave it out")


def refuse_dropout(dropout_p: float) -> None:
    if require_number("dropout_p", plain(dropout_p)) != 0:
        raise refusal("dropout_p", dropout_p, "0, since pagefill is for inference")


def is_invariant(num_splits: int) -> bool:
    """Engines ask for one split to make results independent of the batch."""
    return require_integer("num_splits", num_splits, -1) == 1


def plain(value: Any) -> Any:
    """A number or flag as Python's own. The peers' bindings also take NumPy's, and tensors with no axes."""
    if value is None or isinstance(value, (int, float)):
        return value
    return value.item() if isinstance(value, (torch.Tensor, np.generic)) and value.ndim == 0 else value


def window_of(window_size: Window) -> tuple[int, int]:
    """Any negative side is no bound."""
    is_array = isinstance(window_size, (torch.Tensor, np.ndarray)) and window_size.shape == (2,)
    if not (is_array or (isinstance(window_size, Sequence) and len(window_size) == 2)):
        raise refusal("window_size", shown(window_size), "(left, right), each a count of keys or -1")
    left, right = window_size
    return _side("window_size[0]", left), _side("window_size[1]", right)


def _side(name: str, side: Any) -> int:
    side = plain(side)
    return -1 if isinstance(side, int) and side < 0 else require_integer(name, side, -1)
