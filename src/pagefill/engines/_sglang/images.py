"""Gemma's images, whose tokens see the whole image, and so must be prefilled in one step."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from pagefill.engines._sglang.steps import Image

_LARGEST_GEMMA_4_IMAGE = 1120  # tokens


def seen_whole(config: Any, window: int) -> bool:
    """Whether that is so in a layer with `window`."""
    return config.model_type == "gemma3" or (window >= 0 and _is_gemma_4(config))


def most_tokens(config: Any) -> int:
    """Of one image, or 0 if no layer sees it whole."""
    if config.model_type == "gemma3":
        return int(config.mm_tokens_per_image)
    return _LARGEST_GEMMA_4_IMAGE if _is_gemma_4(config) else 0


def _is_gemma_4(config: Any) -> bool:
    return getattr(getattr(config, "text_config", None), "use_bidirectional_attention", None) == "vision"


def _spans(inputs: Any) -> Iterator[tuple[int, int]]:
    for item in inputs.mm_items if inputs else ():
        if item.is_image() or item.is_video():
            yield from ((first, last + 1) for first, last in item.offsets)


def in_step(forward_batch: Any) -> list[Image]:
    found, row = [], 0
    for inputs, cached, new in zip(
        forward_batch.mm_inputs or (),
        forward_batch.extend_prefix_lens_cpu,
        forward_batch.extend_seq_lens_cpu,
        strict=False,
    ):
        for start, stop in _spans(inputs):
            first, end = max(start, cached), min(stop, cached + new)
            if first < end:
                found.append(Image(row + first - cached, end - first, stop))
        row += new
    return found


def _up_to_an_image(request: Any, cached: int, new: int) -> int:
    """A chunk's `new` tokens, less those of an image that it would cut."""
    for start, stop in _spans(request.multimodal_inputs):
        if start < cached + new < stop:
            return max(start - cached, 0)
    return new


def first_chunk(select: Callable[..., Any], adder: Any, request: Any, **keywords: Any) -> Any:
    """Wraps `PrefillAdder._select_prefill_admission`."""
    from sglang.srt.managers.scheduler_components.prefill_admission import AddReqResult

    chunk = select(adder, request, **keywords)
    if isinstance(chunk, AddReqResult):
        return chunk
    new = _up_to_an_image(request, chunk.prefix_len, chunk.extend_len)
    if new == chunk.extend_len:
        return chunk
    # `branch_cut` has SGLang keep memory for the rest, since other prompts may now fill the step.
    return dataclasses.replace(chunk, extend_len=new, branch_cut=True) if new else AddReqResult.OTHER


def later_chunk(add: Callable[..., Any], adder: Any, request: Any, *arguments: Any) -> Any:
    """Wraps `PrefillAdder._add_chunked_req`, whose last word on the length is `floor_chunked_tokens`."""
    floor = adder.floor_chunked_tokens
    adder.floor_chunked_tokens = lambda *counts: _up_to_an_image(request, request.prefix_len, floor(*counts))
    try:
        return add(adder, request, *arguments)
    finally:
        del adder.floor_chunked_tokens
