"""The hooks that SGLang calls on an attention backend."""

from collections.abc import Callable, Iterator
from typing import Any

import sglang
import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, SharedReadEnds
from sglang.srt.layers.attention.verify_mask import VerifyMask
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.eagle_utils import TreeMaskMode, default_tree_mask_mode

from pagefill.compat._shared import refuse_given
from pagefill.engines._sglang import ahead, images, model, refusals
from pagefill.engines._sglang.latent import Latent, Projected, parts
from pagefill.engines._sglang.layers import Layer
from pagefill.engines._sglang.steps import Step, tree_mask
from pagefill.engines._startup import announce, finish_builds
from pagefill.errors import require_choice

_MODES = ("EXTEND", "MIXED", "DECODE", "TARGET_VERIFY", "DRAFT_EXTEND_V2")


class PagefillBackend(AttentionBackend):
    needs_cpu_seq_lens = False
    requires_eager_metadata = True  # a tree mask may come in a new tensor at each step

    def __init__(self, runner: Any) -> None:
        super().__init__()
        refusals.check_model(runner)
        refusals.check_settings(runner)
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        self.forward_metadata: Step | None = None
        self._runner, self._table = runner, runner.req_to_token_pool.req_to_token
        self._for_graph = False
        announce("SGLang", sglang.__version__, self._table.device)

        algorithm = runner.spec_algorithm
        reads_target = runner.is_draft_worker and algorithm.is_frozen_kv_mtp()
        self._pool = (
            runner.token_to_kv_pool_allocator.get_kvcache() if reads_target else self.token_to_kv_pool
        )
        modules = model.attention_modules(runner.model)
        self._layers = {
            (m, m.layer_id): model.describe(runner, self._pool, m, parent) for m, parent in modules
        }
        self._kinds = {layer.kind for layer in self._layers.values()}

        # EAGLE's workers write trees where the backend says. The others bring masks of their own.
        self._offers_mask = (
            algorithm.is_eagle() or algorithm.is_standalone()
        ) and not algorithm.is_frozen_kv_mtp()
        self._wide_masks = algorithm.is_frozen_kv_mtp() or (
            not self._offers_mask and default_tree_mask_mode() == TreeMaskMode.FULL_MASK
        )
        self._verifies_trees = refusals.verifies_trees(runner)
        self._trees: torch.Tensor | None = None
        self._mask: Any = None
        self._hold_trees(len(self._table), get_spec().speculative_num_draft_tokens or 0)
        finish_builds(self.calls(), self._table.device)

    def calls(self) -> Iterator[Callable[[], object]]:
        """All that its layers can ask for, on meta tensors."""
        runner = self._runner
        drafts_trees = self._verifies_trees and self._offers_mask
        return ahead.calls(
            self._layers.values(),
            runner.page_size,
            trees=self._verifies_trees and not runner.is_draft_worker,
            branches=drafts_trees and runner.is_draft_worker,
        )

    def _hold_trees(self, requests: int, size: int) -> None:
        if self._mask is None or len(self._mask.buffer) < requests * size**2:  # graphs hold its address
            buffer = self._table.new_ones(requests * size**2, dtype=torch.bool)
            self._mask = VerifyMask(buffer=buffer, mode=TreeMaskMode.QLEN_ONLY, max_bs=requests)

    @property
    def verify_mask(self) -> Any:
        return self._mask if self._offers_mask else None

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._hold_trees(max_bs, max_num_tokens // max_bs)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    get_cpu_graph_seq_len_fill_value = get_cuda_graph_seq_len_fill_value

    def draft_extend_metadata_captured_in_graph(self) -> bool:
        """This lets SGLang put all of a multi-layer draft's steps in one graph."""
        return True

    def shared_read_ends(self, fm: Any) -> SharedReadEnds:
        """Every layer reads `req_to_token` itself, so the scheduler must leave it alone until the end."""
        return (
            SharedReadEnds.POST_REPLAY if fm.is_decode() or fm.is_target_verify() else SharedReadEnds.UNKNOWN
        )

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """Before each step or replay. Of what a batch needs, only trees are not in SGLang's fixed buffers."""
        self._for_graph, self._trees = in_capture, None
        if not (self._verifies_trees and forward_batch.forward_mode.is_target_verify()):
            return
        drafts, lens, held = forward_batch.spec_info, forward_batch.seq_lens, self._mask.buffer
        flags = len(lens) * drafts.draft_token_num**2
        if drafts.custom_mask is held and flags <= len(held):
            self._trees = held
        else:
            trees = tree_mask(drafts.custom_mask, drafts.draft_token_num, lens, self._wide_masks)
            self._trees = held[:flags].copy_(trees) if flags <= len(held) else trees

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """Device work alone, which a graph records and replays for whatever its buffers then hold."""
        given, mode = forward_batch, forward_batch.forward_mode
        if mode.is_idle():
            self.forward_metadata = None
            return
        require_choice("forward_mode", mode.name, _MODES)
        refuse_given(bidir_blocks=given.bidir_blocks, ragged_verify_layout=given.ragged_verify_layout)
        # Padding and an idle rank's made-up request lie on row 0, where only the first entry is a slot.
        rows, lens = given.req_pool_indices, given.seq_lens
        if mode.is_decode():
            step = self.step(rows, lens, 1, given.out_cache_loc)
        elif mode.is_target_verify():
            new = given.spec_info.draft_token_num
            step = self.step(rows, (lens + new) * (rows != 0), new, given.out_cache_loc)
            step.trees = self._trees
        else:
            new = given.extend_seq_lens
            rows, lens = rows[: len(new)], lens[: len(new)]
            step = self.step(rows, lens * (rows != 0), new, given.out_cache_loc)
            if not mode.is_draft_extend_v2() and any(kind.images for kind in self._kinds):
                step.images = images.in_step(given)
        # A graph replays other lengths than the host knows now, and accepted drafts reach the host late.
        if not self._for_graph and (mode.name == "EXTEND" or self._runner.spec_algorithm.is_none()):
            step.host_lens = given.seq_lens_cpu
        self.begin(step)

    def step(
        self, rows: torch.Tensor, lens: torch.Tensor, new: torch.Tensor | int, slots: torch.Tensor | None
    ) -> Step:
        to_window_pool = getattr(self._pool, "full_to_swa_index_mapping", None)
        return Step(self._table, self._runner.page_size, rows, lens, new, slots, to_window_pool)

    def begin(self, step: Step) -> None:
        self.forward_metadata = step
        for kind in self._kinds:  # now, outside a compiled model
            step.tables(kind, step.tokens)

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
    ) -> Any:
        step, ours = self.forward_metadata, self._layers.get((layer, layer.layer_id)) or self._add(layer)
        assert step is not None
        query: Any = q
        key: Any = k
        if isinstance(ours, Latent):
            query, key = parts(q, others.pop("q_rope", None)), parts(k, others.pop("k_rope", None))
        if others:
            refuse_given(**others)
        if isinstance(ours, Projected):
            refuse_given(sinks=sinks, save_kv_cache=save_kv_cache or None)
            assert v is not None
            return ours.forward(step, q, key, v, forward_batch)
        self._pool.layer_router.read(layer.layer_id)  # waits for a layer that is on its way from the host
        if save_kv_cache and k is not None and v is not None:
            ours.write(step, key, v, forward_batch.out_cache_loc)
        return ours.attend(step, query, sinks, forward_batch._attn_output)

    forward_decode = forward_extend

    def _add(self, module: Any) -> Layer:
        """A layer that the model made or renumbered after the start."""
        layer = self._layers[module, module.layer_id] = model.describe(self._runner, self._pool, module, None)
        return layer


class DraftBackend:
    """A backend for each of the steps in which a draft model extends `topk` branches of each request."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, topk: int, steps: int) -> None:
        self.attn_backends = [PagefillBackend(runner) for _ in range(steps - 1)]
        self._topk, self._steps = topk, steps

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Everything is read from SGLang's own buffers."""

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """Likewise."""

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        rows, lens = forward_batch.req_pool_indices, forward_batch.seq_lens
        slots, real = forward_batch.out_cache_loc.view(-1, self._steps), rows != 0
        for depth, backend in enumerate(self.attn_backends, 1):
            if self._topk == 1:  # a chain follows its prefix in `req_to_token`
                step = backend.step(rows, (lens + depth) * real, 1, slots[:, depth - 1])
            else:
                step = backend.step(rows, lens, self._topk, slots[:, depth - 1])
                step.branch_slots = slots[:, :depth]
            backend.begin(step)

    init_forward_metadata = init_forward_metadata_in_graph
