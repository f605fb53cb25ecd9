"""The one call that FlashAttention's entry points, in all of its builds, are translated to."""
