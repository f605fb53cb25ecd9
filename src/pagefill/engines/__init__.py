"""Attention backends for vLLM, SGLang and transformers. Each imports its engine only when it is used."""
