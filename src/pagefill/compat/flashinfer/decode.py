"""FlashInfer's decode, as prefill in which every request has the same few queries."""

import functools

import torch

from pagefill.compat._shared import missing_name, peer_names, refuse_given
from pagefill.compat._tokens import bounds_of, multiples
from pagefill.compat.flashinfer._paged import BatchPrefillWithPagedKVCacheWrapper
from pagefill.compat.flashinfer._setup import Dtype, Result, dtype_of, options_of
from pagefill.compat.flashinfer._single import single_decode_with_kv_cache
from pagefill.compat.flashinfer._wrapper import Workspace
from pagefill.compat.flashinfer.page import PagedCache
from pagefill.errors import refusal, require_flag, require_integer, require_tensor, shown
from pagefill.spec.cache import FP8
from pagefill.spec.scales import Scale

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "fast_decode_plan",
    "single_decode_with_kv_cache",
]
__getattr__ = functools.partial(missing_name, __name__)
_TABLES = ("indptr", "indices", "last_page_len")
_NAMES = {f"paged_kv_{name}": name for name in _TABLES} | {"head_dim_qk": "head_dim"}


class BatchDecodeWithPagedKVCacheWrapper(Workspace):
    """`plan` once a batch, then `run` for each layer. The workspace only names the device."""

    @peer_names(**{f"paged_kv_{name}_buf": f"paged_kv_{name}_buffer" for name in _TABLES})
    def __init__(
        self,
        float_workspace_buffer: torch.Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: torch.Tensor | None = None,
        paged_kv_indices_buffer: torch.Tensor | None = None,
        paged_kv_last_page_len_buffer: torch.Tensor | None = None,
        backend: str = "auto",
        jit_args: object = None,
        jit_kwargs: object = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(float_workspace_buffer)
        self.use_tensor_cores = use_tensor_cores
        self._q_len: int | None = None
        self._tokens = 0
        cu_q = None
        if require_flag("use_cuda_graph", use_cuda_graph):
            starts = require_tensor("paged_kv_indptr_buffer", paged_kv_indptr_buffer)
            cu_q = torch.zeros(starts.numel(), dtype=torch.int32, device=self.device)
        self._prefill = BatchPrefillWithPagedKVCacheWrapper(
            float_workspace_buffer, kv_layout, use_cuda_graph,
            cu_q, paged_kv_indptr_buffer, paged_kv_indices_buffer, paged_kv_last_page_len_buffer,
            jit_args=jit_args, jit_kwargs=jit_kwargs, batch_invariant=batch_invariant,
        )  # fmt: skip

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._prefill.is_cuda_graph_enabled

    @peer_names(**_NAMES, qo_indptr="indptr")
    def plan(
        self,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        last_page_len: torch.Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: Dtype | None = "float16",
        kv_data_type: Dtype | None = None,
        o_data_type: Dtype | None = None,
        data_type: Dtype | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: torch.Tensor | None = None,
        seq_lens: torch.Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        *,
        window_right: int = 0,
        is_causal: bool | None = None,
        use_token_head_sf: bool = False,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        """Take the batch's tables and options, without waiting for the GPU."""
        refuse_given(window_right=window_right)
        q_len = require_integer("q_len_per_req", q_len_per_req, 1)
        if self.is_cuda_graph_enabled and self._q_len not in (None, q_len):
            raise refusal(
                "q_len_per_req", q_len, f"{self._q_len}, as first planned, with use_cuda_graph=True"
            )
        if is_causal is not None and not require_flag("is_causal", is_causal) and q_len > 1:
            raise refusal("is_causal", False, "True or None, with several queries a request")
        if data_type is not None:
            data_type = dtype_of("data_type", data_type)
        requests = len(bounds_of("indptr", indptr)) - 1
        self._prefill.plan(
            multiples(requests + 1, q_len, self._int_workspace_buffer), indptr, indices, last_page_len,
            num_qo_heads, num_kv_heads, head_dim, page_size, causal=True, pos_encoding_mode=pos_encoding_mode,
            sm_scale=sm_scale, window_left=window_left, logits_soft_cap=logits_soft_cap,
            q_data_type=(data_type or "float16") if q_data_type is None else q_data_type,
            kv_data_type=data_type if kv_data_type is None else kv_data_type, o_data_type=o_data_type,
            seq_lens=seq_lens, block_tables=block_tables, fixed_split_size=fixed_split_size,
            disable_split_kv=disable_split_kv, use_token_head_sf=use_token_head_sf,
            v_sf_swizzled=v_sf_swizzled,
        )  # fmt: skip
        self._q_len, self._tokens = q_len, requests * q_len

    @peer_names(**_NAMES)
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
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: torch.Tensor | None = None,
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: object = None,
    ) -> Result:
        """The output `[B * q_len_per_req, Hq, D]`; with `return_lse`, also lse in base 2."""
        if self._q_len is not None:
            if (
                q_len_per_req is not None
                and require_integer("q_len_per_req", q_len_per_req, 1) != self._q_len
            ):
                raise refusal("q_len_per_req", q_len_per_req, f"{self._q_len}, as planned")
            if require_tensor("q", q).shape[:1] != (self._tokens,):
                raise refusal("q", shown(q), f"{self._tokens} tokens, q_len_per_req for each request")
        return self._prefill.run(
            q, paged_kv_cache, *args, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, out=out, lse=lse,
            return_lse=return_lse, window_left=window_left, sinks=sinks, kv_cache_sf=kv_cache_sf,
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
        )  # fmt: skip

    @peer_names()
    def forward(
        self,
        q: torch.Tensor,
        paged_kv_cache: PagedCache,
        pos_encoding_mode: str = "NONE",
        q_scale: Scale | None = None,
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
        options = options_of(pos_encoding_mode, window_left, True, sm_scale, logits_soft_cap)
        self._prefill._replace_options(options)
        return self.run(q, paged_kv_cache, q_scale, k_scale, v_scale, return_lse=return_lse)

    begin_forward = plan
    forward_return_lse = functools.partialmethod(forward, return_lse=True)
    run_return_lse = functools.partialmethod(run, return_lse=True)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    @peer_names(
        float_workspace_buffer="workspace_buffer",
        **{f"paged_kv_{name}_buffer": f"{name}_buffer" for name in _TABLES},
    )
    def __init__(
        self,
        workspace_buffer: torch.Tensor,
        indptr_buffer: torch.Tensor,
        indices_buffer: torch.Tensor,
        last_page_len_buffer: torch.Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        buffers = indptr_buffer, indices_buffer, last_page_len_buffer
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)


@peer_names()
def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper,
    indptr: torch.Tensor,
    indices: torch.Tensor,
    last_page_len: torch.Tensor,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    pos_encoding_mode: str = "NONE",
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    q_data_type: Dtype | None = None,
    kv_data_type: Dtype | None = None,
    data_type: Dtype | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    non_blocking: bool = True,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    q_len_per_req: int = 1,
    global_override_indptr_cpu: torch.Tensor | None = None,
) -> None:
    """`plan`, which is as fast. FP8 queries keep the output's dtype from the plan before."""
    before = self._prefill._planned and self._prefill._planned[1]
    out_dtype = before.out_dtype if before and before.operands[0].dtype in FP8 else None
    BatchDecodeWithPagedKVCacheWrapper.plan(  # callers put this function in the place of `self.plan`
        self, indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size,
        pos_encoding_mode, window_left, logits_soft_cap, q_data_type, kv_data_type, out_dtype, data_type,
        sm_scale, fixed_split_size=fixed_split_size, disable_split_kv=disable_split_kv,
        q_len_per_req=q_len_per_req,
    )  # fmt: skip
