"""Sparse MLA. SGLang keeps the metadata of its indexer, and pagefill writes the cache and attends."""

from collections.abc import Callable, Iterator
from typing import Any

import sglang
import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention import dsa_backend
from sglang.srt.runtime_context import get_exec

from pagefill import Batch
from pagefill.compat._shared import refuse_given
from pagefill.engines._sglang import ahead, model, refusals
from pagefill.engines._sglang.latent import Projected, Sparse, parts
from pagefill.engines._startup import announce, finish_builds


class SparseBackend(dsa_backend.DeepseekSparseAttnBackend):
    def __init__(self, runner: Any, **settings: Any) -> None:
        refusals.check_model(runner)
        refusals.check_settings(runner)
        refusals.check_sparse(runner)
        super().__init__(runner, **settings)
        refusals.refuse_if(not self.use_fused_topk, "an indexer that gives positions in place of slots")
        # Under any name of its own, SGLang would plan for that kernel, or number the keys in another way.
        self.dsa_prefill_impl = self.dsa_decode_impl = "pagefill"
        self._pool, device = runner.token_to_kv_pool, self.req_to_token.device
        announce("SGLang", sglang.__version__, device)
        modules = model.attention_modules(runner.model)
        self._layers = {m: model.describe(runner, self._pool, m, parent) for m, parent in modules}
        self._batches: dict[tuple[type, int], Batch] = {}
        finish_builds(self.calls(), device)

    def calls(self) -> Iterator[Callable[[], object]]:
        return ahead.calls(self._layers.values(), 1)

    def set_dsa_prefill_impl(self, forward_batch: Any = None) -> None:
        """Prompts so short that the indexer would choose every key attend over projected keys."""
        self.use_mha = bool(
            forward_batch is not None
            and forward_batch.forward_mode.is_extend_without_speculative()
            and self.supports_mha_one_shot
            and not get_exec().features.enable_return_indexer_topk
            and forward_batch.seq_lens_cpu.max() <= envs.SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD.get()
            and forward_batch.seq_lens_cpu.sum() <= forward_batch.get_max_chunk_capacity()
        )

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        self._batches = {}

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """Each graph makes its own batch, and so holds its own plan."""
        super().init_forward_metadata_in_graph(forward_batch)
        self._batches = {}

    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        q_rope: torch.Tensor | None = None,
        k_rope: torch.Tensor | None = None,
        topk_indices: torch.Tensor | None = None,
        **others: Any,
    ) -> Any:
        refuse_given(**others)
        ours, tokens = self._layers[layer], len(q)
        batch = self._batches.get((type(ours), tokens))
        if batch is None:
            bounds = self.forward_metadata.cu_seqlens_q, self.forward_metadata.cu_seqlens_k
            if isinstance(ours, Sparse):
                bounds = torch.arange(0, tokens + 1, tokens, device=q.device), None
            batch = self._batches[type(ours), tokens] = Batch.from_varlen(*bounds)
        if isinstance(ours, Projected):
            return ours.attend_to(q, k, v, batch, prefix=False, lse=False)
        assert isinstance(ours, Sparse)
        self._pool.layer_router.read(layer.layer_id)  # waits for a layer that is on its way from the host
        if save_kv_cache:
            ours.store(parts(k, k_rope), forward_batch.out_cache_loc)
        return ours.attend_to(parts(q, q_rope), batch, self._pad_topk_indices(topk_indices, tokens))

    forward_decode = forward_extend


class SparseDraftBackend(dsa_backend.DeepseekSparseAttnMultiStepBackend):
    """A backend for each of a draft model's steps."""

    def __init__(self, runner: Any, topk: int, steps: int, **settings: Any) -> None:
        super().__init__(runner, topk, 1)  # for which it makes no backends of its own
        self.speculative_num_steps = steps
        settings |= {"topk": topk, "speculative_num_steps": steps}
        self.attn_backends = [
            SparseBackend(runner, speculative_step_id=step, **settings) for step in range(steps - 1)
        ]
