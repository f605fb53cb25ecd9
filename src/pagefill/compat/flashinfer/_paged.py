"""FlashInfer's wrapper for prefill over a paged cache."""

import functools

import torch

import pagefill
from pagefill.compat._shared import peer_names, refuse_given
from pagefill.compat.flashinfer._setup import NAMES, Dtype, Result, options_of, run_batch, scales_of, setup_of
from pagefill.compat.flashinfer._wrapper import Wrapper
from pagefill.compat.flashinfer.page import CACHE_NAMES, PagedCache, get_seq_lens, split_cache
from pagefill.errors import require_integer, require_tensor
from pagefill.spec.scales import Scale


class BatchPrefillWithPagedKVCacheWrapper(Wrapper):
    """`plan` once a batch, then `run` for each layer. The workspace only names the device."""

    @peer_names()
    def __init__(
        self,
        float_workspace_buffer: torch.Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: torch.Tensor | None = None,
        paged_kv_indptr_buf: torch.Tensor | None = None,
        paged_kv_indices_buf: torch.Tensor | None = None,
        paged_kv_last_page_len_buf: torch.Tensor | None = None,
        custom_mask_buf: torch.Tensor | None = None,
        mask_indptr_buf: torch.Tensor | None = None,
        backend: str = "auto",
        jit_args: object = None,
        jit_kwargs: object = None,
        variant_owns_mask: bool = False,
        max_total_num_rows: int | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        refuse_given(jit_args=jit_args, jit_kwargs=jit_kwargs, variant_owns_mask=variant_owns_mask)
        buffers = {
            "qo_indptr": qo_indptr_buf,
            "paged_kv_indptr": paged_kv_indptr_buf,
            "paged_kv_indices": paged_kv_indices_buf,
            "paged_kv_last_page_len": paged_kv_last_page_len_buf,
        }
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            use_cuda_graph,
            buffers,
            custom_mask_buf,
            batch_invariant,
        )

    @peer_names()
    def plan(
        self,
        qo_indptr: torch.Tensor,
        paged_kv_indptr: torch.Tensor,
        paged_kv_indices: torch.Tensor,
        paged_kv_last_page_len: torch.Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: torch.Tensor | None = None,
        packed_custom_mask: torch.Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: Dtype = "float16",
        kv_data_type: Dtype | None = None,
        o_data_type: Dtype | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: torch.Tensor | None = None,
        token_pos_in_items_ptr: torch.Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: torch.Tensor | None = None,
        seq_lens: torch.Tensor | None = None,
        seq_lens_q: torch.Tensor | None = None,
        block_tables: torch.Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        """Take the batch's tables and options, without waiting for the GPU."""
        refuse_given(
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            token_pos_in_items_len=token_pos_in_items_len,
            max_item_len_ptr=max_item_len_ptr,
            seq_lens_q=seq_lens_q,
            block_tables=block_tables,
            use_token_head_sf=use_token_head_sf,
            v_sf_swizzled=v_sf_swizzled,
        )
        setup = setup_of(
            (num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo),
            (require_integer("page_size", page_size, 1),),
            (q_data_type, kv_data_type, o_data_type),
            options_of(pos_encoding_mode, window_left, causal, sm_scale, logits_soft_cap),
            self._is_invariant(disable_split_kv, fixed_split_size),
        )
        cu_q = self._bounds("qo_indptr", qo_indptr)
        starts = self._vector("paged_kv_indptr", paged_kv_indptr, len(cu_q))
        last = self._vector("paged_kv_last_page_len", paged_kv_last_page_len, len(cu_q) - 1)
        if not (starts.is_cpu and last.is_cpu and getattr(seq_lens, "is_cpu", True)):
            starts, last = self._here(starts), self._here(last)
        if seq_lens is not None:
            lens = require_tensor("seq_lens", seq_lens).flatten()
            lens = self._vector("seq_lens", lens.long() if lens.dtype == torch.uint32 else lens, len(last))
            last = (lens if starts.is_cpu else self._here(lens)) - (starts.diff() - 1).clamp(
                min=0
            ) * page_size

        def kv_lens() -> torch.Tensor:
            return get_seq_lens(starts, last, page_size) * (starts.diff() > 0)

        *tables, mask = self._hold(
            qo_indptr=cu_q,
            paged_kv_indptr=starts,
            paged_kv_indices=self._vector("paged_kv_indices", paged_kv_indices, "pages"),
            paged_kv_last_page_len=last,
            custom_mask=self._flat_mask(custom_mask, packed_custom_mask, cu_q, kv_lens),
        )
        self._planned = pagefill.Batch.from_page_list(*tables, mask=mask), setup

    @peer_names(
        **NAMES,
        **CACHE_NAMES,
        kv_indptr="paged_kv_indptr",
        page_indices="paged_kv_indices",
        last_page_lens="paged_kv_last_page_len",
        sink_logits="sinks",
    )
    def run(
        self,
        q: torch.Tensor,
        paged_kv_cache: PagedCache,
        *args: Scale | None,
        q_scale: Scale | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
        out: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: torch.Tensor | None = None,
        kv_cache_sf: object = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None,
    ) -> Result:
        """The output `[T, Hq, Dv]`; with `return_lse`, also lse, by default `[T, Hq]` in base 2."""
        refuse_given(
            kv_cache_sf=kv_cache_sf,
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
            use_fp16_softmax=use_fp16_softmax,
            uses_spcompress=uses_spcompress,
        )
        k, v = split_cache(paged_kv_cache, self._layout)
        tensors = {"q": q, "paged_kv_cache's K": k, "paged_kv_cache's V": v}
        scales = scales_of(args, q_scale, k_scale, v_scale)
        batch, setup = self._plan()
        results = out, lse, return_lse, lse_base, lse_layout
        return run_batch(batch, setup, tensors, *results, window_left, sink_logits=sinks, **scales)

    @peer_names()
    def forward(
        self,
        q: torch.Tensor,
        paged_kv_cache: PagedCache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Result:
        """`run`, with these options in place of the plan's."""
        self._replace_options(options_of(pos_encoding_mode, window_left, causal, sm_scale, logits_soft_cap))
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)

    begin_forward = plan
    forward_return_lse = functools.partialmethod(forward, return_lse=True)
    run_return_lse = functools.partialmethod(run, return_lse=True)
