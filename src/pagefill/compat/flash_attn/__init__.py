"""FlashAttention-2's inference calls, from the `flash_attn` package, on any of pagefill's backends."""

import functools

from pagefill.compat._shared import missing_name
from pagefill.compat.flash_attn import bert_padding as bert_padding
from pagefill.compat.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
__getattr__ = functools.partial(missing_name, __name__)
