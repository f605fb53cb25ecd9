"""The options of `attention`, each declared once.

From these declarations follow the memo's key (runtime/memo.py), the operators' schemas
(runtime/operator_options.py), the build key (`Features`), the kernels' parameters (backends/gpu.py) and
`warm`'s flags (spec/warm_flags.py).
"""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch

from pagefill.errors import require_choice
from pagefill.spec.masking import FAR, check_count, check_window
from pagefill.spec.option_kinds import (
    Flag,
    KeyIndices,
    Kind,
    Number,
    Plain,
    Scaling,
    SecondPart,
    Sizes,
    Tensor,
    make_tuple,
)
from pagefill.spec.scales import Scale

BACKENDS = ("hopper", "triton", "cpu")
"""In order of preference."""
PATHS = ("direct", "gather")

# Kernels multiply scores by the fp32 quotient of these two, which must neither overflow nor vanish.
MAX_FACTOR = 2**64
MAX_SOFTCAP = 2**32


def _choice(choices: Sequence[str]) -> Plain:
    choices = ("auto", *choices)
    return Plain(
        default="auto", checker=functools.partial(require_choice, choices=choices), operator_types=(str,)
    )


def _pool_shape(sizes: Sizes) -> tuple[int, ...]:
    return sizes.cache.pages, sizes.cache.page_size, sizes.cache.heads


class Options(NamedTuple):
    """As the caller gave them, or as checked. No field has a default, so that none can be left behind."""

    causal: Annotated[
        bool,
        Flag(
            default=True,
            switch="not_causal",
            help="causal=False",
            example=False,
            is_on=lambda o: not o.causal,
        ),
    ]
    scale: Annotated[
        Any,
        Number(
            if_none=lambda sizes: int(sizes.cache.head_size) ** -0.5,
            switch="any_sign",
            help="a scale that is zero or negative",
            example=-1.0,
            is_on=lambda options: not score_factor(options) > 2.0**-100,
        ),
    ]
    window: Annotated[
        Any,
        Plain(
            checker=check_window,
            operator_types=(Sequence[int],),
            switch="window",
            help="a window of any size",
            example=(1, 1),
            is_on=lambda options: options.window[0] < FAR or options.window[1] < FAR,
        ),
    ]
    sink_tokens: Annotated[int, Plain(default=0, checker=check_count, operator_types=(int,))]
    softcap: Annotated[
        Any,
        Number(
            accepts=lambda cap: cap == 0 or 1 / MAX_SOFTCAP <= cap <= MAX_SOFTCAP,
            accepted="a number from 2^-32 to 2^32, or None or 0 for no cap",
            switch="softcap",
            help="a cap of any size",
            example=1.0,
        ),
    ]
    sink_logits: Annotated[
        torch.Tensor | None,
        Tensor(shape=lambda sizes: (sizes.q_heads,), switch="sink_logits", help="sink logits"),
    ]
    alibi_slopes: Annotated[
        torch.Tensor | None,
        Tensor(
            shape=lambda sizes: (sizes.requests, sizes.q_heads),
            leading="requests",
            switch="alibi",
            help="ALiBi slopes",
        ),
    ]
    q_scale: Annotated[
        Scale | None,
        Scaling(
            shape=lambda sizes: (sizes.tokens, sizes.q_heads),
            leading="tokens",
            switch="q_scale",
            help="what it varies by",
        ),
    ]
    k_scale: Annotated[Scale | None, Scaling(shape=_pool_shape, switch="k_scale", help="what it varies by")]
    v_scale: Annotated[Scale | None, Scaling(shape=_pool_shape, switch="v_scale", help="what it varies by")]
    key_indices: Annotated[
        torch.Tensor | None,
        KeyIndices(leading="tokens", switch="key_indices", help="key_indices of any count"),
    ]
    invariant: Annotated[bool, Flag(default=False, switch="invariant", help="invariant=True", example=True)]
    mixed_precision: Annotated[
        bool, Flag(default=False, switch="mixed_precision", help="mixed_precision=True", example=True)
    ]
    backend: Annotated[str, _choice(BACKENDS)]
    path: Annotated[str, _choice(PATHS)]
    # These two are no keywords: `as_plain_tensors` takes them from `q` and the caches.
    q_rest: Annotated[
        torch.Tensor | None,
        SecondPart(leading="tokens", switch="q_split", help="for q in two parts, the first's size"),
    ]
    cache_format: Annotated[str, Plain(default="", checker=lambda name, value: value, operator_types=(str,))]


KINDS: dict[str, Kind] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(Options, include_extras=True).items()
}
DEFAULTS = Options(*(kind.default for kind in KINDS.values()))
SWITCHES = {kind.switch: kind for kind in KINDS.values() if kind.switch}

Features: Any = make_tuple(
    "Features",
    SWITCHES,
    defaults=[k.off for k in SWITCHES.values()],
)
"""What the options make of the code: each switch's value. It is part of every build key."""


def number_of(scale: Scale | None) -> float:
    """The part of a checked scale that the host knows."""
    return 1.0 if scale is None or isinstance(scale, torch.Tensor) else scale


def score_factor(options: Options) -> float:
    """What Q K^T is multiplied by, short of the scales that are tensors."""
    factor: float = options.scale * number_of(options.q_scale) * number_of(options.k_scale)
    return factor


def features_of(options: Options, sizes: Sizes) -> Any:
    return Features(*[kind.feature(name, options, sizes) for name, kind in KINDS.items() if kind.switch])


def switches_on(features: Any) -> dict[str, Any]:
    return {name: value for name, value in features._asdict().items() if value not in (False, "number")}
