"""Which shared tests run on the triton backend, in Triton's interpreter, where there is no GPU."""

_QUICK = {
    "test_bad_tables.py": ["test_exceeding_max_kv_tokens_never_truncates[triton-gather]"],
    "test_fp8.py": [
        "test_dtypes[triton-direct-torch.bfloat16-torch.float8_e4m3fn-128-vectorized]",
        "test_dtypes[triton-direct-torch.float16-torch.float8_e5m2-64-paged]",
        "test_scales[triton-direct-all_fp8-head]",
        "test_zero_and_negative_scales[triton-direct-all_fp8]",
    ],
    "test_hazards.py": [
        "test_pages_at_the_far_end_of_a_pool_of_over_2_31_elements[triton-vectorized]",
        "test_pages_left_of_the_window_may_be_gone[triton-direct-block_table--1]",
        "test_softcap_saturates[triton-direct]",
        "test_equal_scores_whose_rounding_alone_would_overflow_p[triton-direct-300-False-64]",
    ],
    "test_heads.py": [
        "test_groups[triton-direct-7-1]",
        "test_head_sizes[triton-direct-33]",
        "test_values_of_another_size[triton-direct-vectorized-72-136]",
        "test_values_of_another_size[triton-direct-latent-576-512]",
    ],
    "test_invariance.py": ["test_chunked_prefill[triton-gather-plain]"],
    "test_key_indices.py": ["test_key_indices[triton-gqa]"],
    "test_layouts.py": ["test_page_sizes[triton-direct-vllm-528]"],
    "test_long_prefixes.py": ["test_few_tokens_over_a_long_prefix[triton-direct-window_and_sink_tokens]"],
    "test_masks.py": [
        f"test_a_rule_takes_the_place_of_causal[triton-direct-{rule}]"
        for rule in ("mask", "tree_mask", "key_ranges")
    ],
    "test_scores.py": [
        "test_scores_are_scaled_then_capped_then_biased[triton-direct]",
        "test_two_negative_factors[triton-direct]",
    ],
    "test_shared_prefixes.py": ["test_shapes[triton-drafts]"],
    "test_table_forms.py": [
        "test_forms[triton-direct-int64-page_list]",
        "test_forms[triton-direct-strided-token_table]",
        "test_empty_requests_and_padding_rows[triton-direct-varlen]",
        "test_token_tables_with_runs_or_over_pages[triton-direct-slots-16]",
    ],
}

INTERPRETED = {f"{file}::{name}" for file, names in _QUICK.items() for name in names}

# These need graphs, streams, a compiler or the command line's own choice of device, even under --interpret.
NEVER_INTERPRETED = {"test_serving.py", "test_compile.py", "test_cli.py"}
