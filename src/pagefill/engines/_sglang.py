"""SGLang's attention backend: one `Batch` a step, read straight from `req_to_token`."""

import dataclasses
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, SharedReadEnds
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, window_write_locs
from sglang.srt.runtime_context import get_exec, get_parallel
from sglang.srt.speculative.eagle_utils import TreeMaskMode, default_tree_mask_mode

import pagefill
from pagefill.compat._shared import refuse_given
from pagefill.errors import refusal, require_choice, shown
from pagefill.spec.cache import FP8

_CACHE_TYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
_MODES = ("EXTEND", "MIXED", "DECODE", "TARGET_VERIFY")


@dataclasses.dataclass(slots=True)
class PagefillMetadata:
    batch: pagefill.Batch
    window_batch: pagefill.Batch | None = None
    """The same requests in the slots of the window layers' own pool, if there is one."""
    window_slots: torch.Tensor | None = None
    """Where the new tokens go in that pool."""


class PagefillBackend(AttentionBackend):
    requires_eager_metadata = True  # a tree mask comes in a new tensor at each step

    def __init__(self, runner: Any) -> None:
        super().__init__()
        refuse_given(
            use_mla_backend=runner.use_mla_backend,
            enable_unified_memory=runner.runner_ids.is_translating,
            context_parallelism=max(get_parallel().attn_cp_size, get_parallel().attn_dcp_size) > 1,
            attention_chunk_size=runner.attention_chunk_size,
        )
        require_choice("kv_cache_dtype", runner.kv_cache_dtype_str, _CACHE_TYPES)
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        self.forward_metadata: PagefillMetadata | None = None
        self._page_size = runner.page_size
        self._invariant = bool(get_exec().deterministic.enable_deterministic_inference)
        self._has_window_pool = self.kv_layers.routes_to(IdSpaceKind.SLIDING_WINDOW)
        self._for_graph = False
        self._trees: torch.Tensor | None = None
        self._graph_trees: torch.Tensor | None = None

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        if self._graph_trees is None:  # graphs hold its address
            size, device = (
                max_num_tokens * (max_num_tokens // max_bs),
                self.req_to_token_pool.req_to_token.device,
            )
            self._graph_trees = torch.zeros(size, dtype=torch.bool, device=device)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def shared_read_ends(self, fm: Any) -> SharedReadEnds:
        """Every layer reads `req_to_token` itself, so the scheduler must leave it alone until the end."""
        return (
            SharedReadEnds.POST_REPLAY if fm.is_decode() or fm.is_target_verify() else SharedReadEnds.UNKNOWN
        )

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        raise refusal(
            "SGLANG_ENABLE_OVERLAP_PLAN_STREAM", "on", "off, so that a tree is drafted before it is read"
        )

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """Before each step or replay. Of what a batch needs, only trees are not in SGLang's fixed buffers."""
        self._for_graph, self._trees = in_capture, None
        if forward_batch.forward_mode.is_target_verify():
            refuse_given(ragged_verify_layout=forward_batch.ragged_verify_layout)
            trees, held = _trees(forward_batch.spec_info, forward_batch.seq_lens), self._graph_trees
            if held is not None and len(trees) <= len(held):
                trees = held[: len(trees)].copy_(trees)
            elif in_capture:
                raise refusal(
                    "spec_info", f"{len(trees)} flags of trees", "what init_cuda_graph_state allowed"
                )
            self._trees = trees

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """Device work alone, which a graph records and replays for whatever its buffers then hold."""
        step, mode = forward_batch, forward_batch.forward_mode
        if mode.is_idle():
            self.forward_metadata = None
            return
        require_choice("forward_mode", mode.name, _MODES)
        refuse_given(bidir_blocks=step.bidir_blocks)
        rows, lens, drafts = step.req_pool_indices, step.seq_lens, 0
        if mode.is_target_verify():
            drafts = step.spec_info.draft_token_num
            lens = (lens + drafts) * (rows != 0)  # row 0 pads a graph, and lists no real slots
        if drafts or mode.is_decode():
            cu_q = torch.arange(0, (len(lens) + 1) * (drafts or 1), drafts or 1, device=lens.device)
        else:
            cu_q = torch.nn.functional.pad(step.extend_seq_lens.cumsum(0), (1, 0))
            rows, lens = rows[: len(cu_q) - 1], lens[: len(cu_q) - 1]

        # A graph replays other lengths than the host knows now.
        known = None if self._for_graph or drafts or mode.is_decode() else step.seq_lens_cpu
        bound = None if known is None else int(known.sum())

        def batch_of(table: torch.Tensor, rows: torch.Tensor) -> pagefill.Batch:
            return pagefill.Batch.from_token_table(
                cu_q, table, rows, lens, self._page_size, tree_mask=self._trees, max_kv_tokens=bound
            )

        table = self.req_to_token_pool.req_to_token
        self.forward_metadata = metadata = PagefillMetadata(batch_of(table, rows))
        if self._has_window_pool:
            used = table[rows, : None if known is None else int(known.max())]
            own_rows = torch.arange(len(rows), device=rows.device)
            metadata.window_batch = batch_of(
                self.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, used), own_rows
            )
            metadata.window_slots = self.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, step.out_cache_loc)

    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> torch.Tensor:
        _require_supported(layer, others)
        metadata = self.forward_metadata
        assert metadata is not None
        pool = self.kv_layers.read(layer.layer_id)
        k_cache, v_cache = pool.kv()
        if k_cache.dim() == 4:
            if not getattr(pool.view, "use_hnd", False):
                raise refusal("k_cache", shown(k_cache), "SGLang's NHD, HND or vectorized layout")
            k_cache, v_cache = k_cache.transpose(1, 2), v_cache.transpose(1, 2)
        scaled = k_cache.dtype in FP8 and layer.k_scale is not None

        if save_kv_cache and k is not None and v is not None:
            # SGLang may cut a batch's padding from `k` and `out_cache_loc` after the metadata is made.
            ids = None if metadata.window_slots is None else metadata.window_slots[: len(k)]
            slots = KVWriteLoc.for_batch(forward_batch, window_locs=window_write_locs(self.runner_ids, ids))
            # The pool divides by the scales in place.
            pool.store(
                layer, slots, *((k.clone(), v.clone(), layer.k_scale, layer.v_scale) if scaled else (k, v))
            )

        out = pagefill.attention(
            q.reshape(len(q), layer.tp_q_head_num, layer.qk_head_dim),
            k_cache,
            v_cache,
            metadata.batch if metadata.window_batch is None or pool.owner else metadata.window_batch,
            scale=layer.scaling,
            window=(layer.sliding_window_size, -1),  # which leaves out the token itself, as ours does
            softcap=layer.logit_cap,
            sink_logits=sinks,
            k_scale=layer.k_scale_float if scaled else None,
            v_scale=layer.v_scale_float if scaled else None,
            invariant=self._invariant,
        )
        return out.flatten(1)

    forward_decode = forward_extend


def _trees(spec_info: Any, prefix_lens: torch.Tensor) -> torch.Tensor:
    """A `tree_mask` for `prefix_lens`, which may end with a graph's padding that the step's mask lacks."""
    size, mask, device = spec_info.draft_token_num, spec_info.custom_mask, prefix_lens.device
    tokens = torch.arange(size, device=device)
    if mask is None:  # chains
        return (tokens[:, None] >= tokens).flatten().repeat(len(prefix_lens))
    # On a GPU, each row of SGLang's mask begins with the prefix.
    skipped = prefix_lens.long() * (default_tree_mask_mode() == TreeMaskMode.FULL_MASK)
    widths = (skipped + size)[:, None, None]
    starts = size * (widths.cumsum(0) - widths) + skipped[:, None, None]
    flags = mask.flatten()[(starts + tokens[:, None] * widths + tokens).clamp(max=mask.numel() - 1)]
    trees: torch.Tensor = flags.bool() | (tokens[:, None] == tokens)
    return trees.flatten()


def _require_supported(layer: Any, keywords: dict[str, Any]) -> None:
    refuse_given(
        is_cross_attention=layer.is_cross_attention,
        xai_temperature_len=max(layer.xai_temperature_len, 0),
        out_dtype=layer.out_dtype,
        window_anchor_at_start=layer.window_anchor_at_start,
        **keywords,
    )
    require_choice("attn_type", layer.attn_type.value, ("decoder",))
    require_choice("pos_encoding_mode", layer.pos_encoding_mode, ("NONE",))
    require_choice("logit_capping_method", layer.logit_capping_method, ("tanh",))
