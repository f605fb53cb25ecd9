"""vLLM's attention backend: one `Batch` a step and cache group, over the cache as it lies."""
