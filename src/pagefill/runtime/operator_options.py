"""`attention`'s options as the flat arguments of operators, which take only tensors and scalars."""

import itertools
from typing import Any, NamedTuple, cast

import torch

from pagefill.jit.torch_library import source_digest
from pagefill.spec.option_kinds import Kind, Scaling
from pagefill.spec.options import KINDS, Options

_RELEASE = source_digest()
"""No operator reads it. torch caches compiled graphs by their arguments, and a plan's size may change."""

_FIELDS = [
    (name + "_number" * position, carrier)
    for name, kind in KINDS.items()
    for position, carrier in enumerate(kind.operator_types)
]
Flat: Any = cast(Any, NamedTuple)("Flat", [*_FIELDS, ("release", str)])


def flatten(options: Options) -> list[Any]:
    """The fields of a Flat, from checked options."""
    if options.cache_format:  # which refuses even the scales that stand for none
        options = options._replace(k_scale=None, v_scale=None)
    return [
        *(part for name, kind in KINDS.items() for part in kind.to_operator(getattr(options, name))),
        _RELEASE,
    ]


def unflatten(flat: Any) -> Options:
    parts = iter(flat)
    return Options(
        *(k.from_operator(*itertools.islice(parts, len(k.operator_types))) for k in KINDS.values())
    )


def on_device(value: Any, kind: Kind, like: object) -> Any:
    """A trace cannot read a one-element scale on the host as a number, so it copies it to `like`'s GPU."""
    if not (isinstance(kind, Scaling) and isinstance(value, torch.Tensor) and isinstance(like, torch.Tensor)):
        return value
    on_host = value.is_cpu and not like.is_cpu and value.numel() == 1
    return torch.ops.pagefill.upload(value, like.device) if on_host else value
