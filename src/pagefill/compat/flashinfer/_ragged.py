"""FlashInfer's wrapper for prefill over keys that lie end to end."""

import functools

import torch

import pagefill
from pagefill.compat._shared import peer_names, refuse_given
from pagefill.compat.flashinfer._setup import NAMES, Dtype, Result, options_of, run_batch, scales_of, setup_of
from pagefill.compat.flashinfer._wrapper import Wrapper
from pagefill.errors import require_tensor
from pagefill.spec.scales import Scale


class BatchPrefillWithRaggedKVCacheWrapper(Wrapper):
    """`plan` once a batch, then `run` for each layer. The workspace only names the device."""

    @peer_names()
    def __init__(
        self,
        float_workspace_buffer: torch.Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: torch.Tensor | None = None,
        kv_indptr_buf: torch.Tensor | None = None,
        custom_mask_buf: torch.Tensor | None = None,
        mask_indptr_buf: torch.Tensor | None = None,
        backend: str = "auto",
        jit_args: object = None,
        jit_kwargs: object = None,
        variant_owns_mask: bool = False,
        *,
        batch_invariant: bool = False,
    ) -> None:
        refuse_given(jit_args=jit_args, jit_kwargs=jit_kwargs, variant_owns_mask=variant_owns_mask)
        buffers = {"qo_indptr": qo_indptr_buf, "kv_indptr": kv_indptr_buf}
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
        kv_indptr: torch.Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: torch.Tensor | None = None,
        packed_custom_mask: torch.Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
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
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: torch.Tensor | None = None,
        seq_lens_q: torch.Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: torch.Tensor | None = None,
        o_indptr: torch.Tensor | None = None,
        qo_indptr_cpu: torch.Tensor | None = None,
        kv_indptr_cpu: torch.Tensor | None = None,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        has_sinks: bool | None = None,
    ) -> None:
        """Take the batch's bounds and options, without waiting for the GPU."""
        refuse_given(
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            token_pos_in_items_len=token_pos_in_items_len,
            max_item_len_ptr=max_item_len_ptr,
            seq_lens=seq_lens,
            seq_lens_q=seq_lens_q,
            v_indptr=v_indptr,
            o_indptr=o_indptr,
            use_token_head_sf=use_token_head_sf,
            has_sinks=has_sinks,
        )
        setup = setup_of(
            (num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo),
            (),
            (q_data_type, kv_data_type, o_data_type),
            options_of(pos_encoding_mode, window_left, causal, sm_scale, logits_soft_cap),
            self._is_invariant(disable_split_kv, fixed_split_size),
        )
        cu_q = self._bounds("qo_indptr", qo_indptr)
        cu_k = self._vector("kv_indptr", kv_indptr, len(cu_q))
        mask = self._flat_mask(custom_mask, packed_custom_mask, cu_q, cu_k.diff)
        cu_q, cu_k, mask = self._hold(qo_indptr=cu_q, kv_indptr=cu_k, custom_mask=mask)
        self._planned = pagefill.Batch.from_varlen(cu_q, cu_k, mask=mask), setup

    @peer_names(**NAMES, k_cache="k", v_cache="v", cu_seqlens_k="kv_indptr")
    def run(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        *args: Scale | None,
        q_scale: Scale | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
        o_scale: float | None = None,
        out: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        kv_cache_sf: object = None,
    ) -> Result:
        """The output `[T, Hq, Dv]`; with `return_lse`, also lse, by default `[T, Hq]` in base 2."""
        refuse_given(o_scale=o_scale, kv_cache_sf=kv_cache_sf)
        if self._layout == "HND" and require_tensor("k", k).dim() == require_tensor("v", v).dim() == 3:
            k, v = k.transpose(0, 1), v.transpose(0, 1)
        scales = scales_of(args, q_scale, k_scale, v_scale)
        batch, setup = self._plan()
        results = out, lse, return_lse, lse_base, lse_layout
        return run_batch(batch, setup, {"q": q, "k": k, "v": v}, *results, None, **scales)

    @peer_names()
    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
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
        return self.run(q, k, v, return_lse=return_lse)

    begin_forward = plan
    forward_return_lse = functools.partialmethod(forward, return_lse=True)
    run_return_lse = functools.partialmethod(run, return_lse=True)
