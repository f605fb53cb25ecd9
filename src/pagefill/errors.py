"""The one error that pagefill raises, and the checks that many modules share."""

import numbers
import sys
from collections.abc import Collection

import torch
from torch.autograd import forward_ad

_LARGEST = int(torch.finfo(torch.float32).max)  # a traced float would cost a second compilation


class PagefillError(ValueError):
    """A refusal. It names the argument, what came and what is accepted, and nothing has been written."""

    argument: str | None = None
    """The name with which the message begins, less any index, if one argument is at fault."""


class MissingBuild(PagefillError):
    """PAGEFILL_NO_JIT forbids a build that is needed. `attention` adds which, and how to make it."""


def error_about(name: str, complaint: str) -> PagefillError:
    """The error for an argument, such as "q", or for one of its entries, such as "kv_lens[3]"."""
    error = PagefillError(f"{name} {complaint}")
    error.argument = name.partition("[")[0]
    return error


def refusal(name: str, found: object, accepted: str) -> PagefillError:
    """That error in its usual form, as in `refusal("q", "of rank 2", "[tokens, heads, head size]")`."""
    return error_about(name, f"is {found}; expected {accepted}")


def shown(value: object) -> str:
    """A short description of anything that a caller may pass."""
    if isinstance(value, torch.Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {list(value.shape)}"
    text = repr(value)
    return text if len(text) <= 60 else f"a {type(value).__name__}"


def require_tensor(name: str, value: object, device: torch.device | None = None) -> torch.Tensor:
    """`value`, if it is a dense tensor, on `device` where one is given, through which no gradient is due."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        raise refusal(name, shown(value), "a dense tensor")
    if device is not None and value.device != device:
        raise refusal(name, f"on {value.device}", f"a tensor on {device}, with the others")
    if value.requires_grad and torch.is_grad_enabled():
        mend = "call it under torch.no_grad() or torch.inference_mode()"
        raise error_about(name, f"requires gradients, and pagefill has no backward pass; {mend}")
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(value).tangent is not None:
        raise refusal(name, "a dual tensor", "one with no tangent, since pagefill has no derivatives")
    return value


def require_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise refusal(name, shown(value), "True or False")
    return value


def require_integer(name: str, value: object, least: int) -> int:
    if isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]  # while tracing; the operator checks the real one
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)) or int(value) < least:
        raise refusal(name, shown(value), f"an integer of at least {least}")
    if int(value) > sys.maxsize:
        raise refusal(name, shown(value), "an integer that fits in 64 bits")
    return int(value)


def require_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise refusal(name, shown(value), "a number")
    number = value if isinstance(value, int) else float(value)  # an integer may be too large to convert
    if not -_LARGEST <= number <= _LARGEST:
        raise refusal(name, shown(value), "a number that is finite in float32")
    return float(number)


def require_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise refusal(name, shown(value), f"one of {', '.join(map(repr, choices))}")
    return value
