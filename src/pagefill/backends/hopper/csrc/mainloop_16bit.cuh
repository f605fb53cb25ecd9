// The main loop for a 16-bit P. A consumer issues tile j's Q K^T together with tile j - 1's P V, and tile j's softmax
// then hides behind that P V and the other consumers' wgmmas. Tile j - 1 may belong to the item before, so the
// pipeline does not drain between items.
#pragma once
#include "consumer.cuh"

struct Mainloop16Bit : Consumer {
  using Consumer::Consumer;
  static_assert(!LAZY_MAX || (STAGES > 2 && !HAS_METADATA));

  PFragment p;      // of the tile whose P V is still pending
  bool p_all_seen;  // `all_seen()` of that tile

  DEVICE void issue_pending_pv(bool all_seen) {
    values.wait_full();
    fence_cp_async<CONVERTS_VALUES>(all_seen);
    issue_pv<true>(o, p, values.tile(), id.first_column());
  }

  // p = 2^(S - row_max). Returns this thread's share of the tile's row sum.
  // `p` is not free until the pending P V has ended, so as many exponentials as take that long come first. Then
  // `wait_for_pv(their sum)` is called, and the rounding hides among the other exponentials.
  template <bool TOOK_MAX, int N, class Wait>
  DEVICE PerRow compute_p(float (&s)[N], Wait wait_for_pv) {
    constexpr int DURING_PV = min_of(TILE_KEYS / 2, round_up(TILE_KEYS * OWN_WIDTH / 600, 4));
    PerRow multiplier = scores.multiplier(a), row_max = softmax.row_max;
    if constexpr (TOOK_MAX && !ALIBI) bound_rounding(multiplier, row_max);
    exponentiate<0, DURING_PV>(s, multiplier, row_max);
    const PerRow sum_so_far = thread_sum<DURING_PV>(s);
    wait_for_pv(fminf(sum_so_far[0], sum_so_far[1]));
    exponentiate<DURING_PV>(s, multiplier, row_max);
    return round_p(p, s, id);
  }

  // Any tile, or only its first KEYS if no row here sees the others.
  template <bool PV_PENDING, int KEYS = TILE_KEYS>
  DEVICE void attend_tile(TileIterator& iter, bool first_tile, bool known_unmasked = false) {
    float s[KEYS / 2];
    keys.wait_full();
    fence_cp_async<CONVERTS_KEYS>(known_unmasked || iter.all_seen());
    take_turn(first_tile);
    issue_qk(s, queries, keys.tile(), id);
    if constexpr (PV_PENDING) issue_pending_pv(p_all_seen);
    pass_turn(first_tile);
    wgmma_wait<PV_PENDING>(s);
    online_softmax<PV_PENDING>(s, iter, first_tile, known_unmasked);
  }

  // The usual step, with a mask and a maximum. At an item's first tile, O is zero or still the last item's.
  template <bool PV_PENDING, int N>
  DEVICE void online_softmax(float (&s)[N], TileIterator& iter, bool first_tile, bool known_unmasked) {
    release_keys(iter.at_last());
    modify_scores(s, iter, known_unmasked || iter.unmasked(), id);
    const PerRow tile_max = scaled_max(s, scores.multiplier(a));
    const PerRow correction = softmax.update_max(tile_max, iter.true_max);
    p_all_seen = known_unmasked || iter.all_seen();
    const PerRow tile_sum = compute_p<true>(s, [&](float sum_so_far) {
      if constexpr (PV_PENDING) {
        force_evaluation(sum_so_far);
        wgmma_wait<0>(o);
        values.release();
      }
      if (!first_tile) rescale(o, correction);
    });
    softmax.update_sum(tile_sum);
    release_metadata();
    iter.step++;
  }

  // A run of unmasked tiles, with no mask and no maximum. A tile's sum shows afterwards whether its P overflowed, so
  // its K is held until then. The first tile that did is redone with a maximum, and ends the run.
  //
  // The loop is as fast as one consumer's own chain of work, where each wait or vote costs 50 to 200 cycles. So
  // they stand where the warp would idle anyway: among the exponentials, or while the next Q K^T runs.
  DEVICE void unmasked_loop(TileIterator& iter, int tiles) {
    const int start = iter.step, stop = start + tiles;
    ScoreFragment s;
    KeyRing held_keys = keys;
    PerRow tile_sum{0, 0};
    const auto overflowed = [&] { return any_of_warpgroup(VOTE + id.index, Softmax::overflowed(tile_sum)); };
    wait_both_full(keys, values);
    fence_cp_async<CONVERTS_KEYS>(p_all_seen);
    ROLLED do {
      // S(j) = Q K(j)^T
      fence_operand(p);
      issue_qk(s, queries, keys.tile(), id);

      // Meanwhile, check P(j - 1).
      if (overflowed()) {
        wgmma_wait<0>(s);
        break;
      }
      held_keys.release_if(iter.step != start);
      softmax.update_sum(tile_sum);

      // O += P(j - 1) V(j - 1)
      issue_pending_pv(true);

      // Meanwhile, P(j) = 2^(S(j) - row_max).
      wgmma_wait<1>(s);
      modify_scores(s, iter, true, id);
      held_keys = keys;
      keys.advance();
      iter.step++;
      tile_sum = compute_p<false>(s, [&](float sum_so_far) {
        keys.wait_full_after(sum_so_far);
        fence_cp_async<CONVERTS_KEYS>(true);
        wgmma_wait<0>(o);
        values.release();
      });
    } while (iter.step < stop);

    p_all_seen = true;
    if (!overflowed()) {
      held_keys.release();
      softmax.update_sum(tile_sum);
      return;
    }

    // Redo the last tile.
    keys = held_keys;
    iter.step--;
    issue_qk(s, queries, keys.tile(), id);
    wgmma_wait<0>(s);
    online_softmax<false>(s, iter, false, true);
  }

  // With a huge row max the two kinds of tile round differently, and which kind a row gets depends on its batch.
  DEVICE bool may_skip_max(const TileIterator& iter) const {
    if (!LAZY_MAX || iter.true_max) return false;
    return !(INVARIANT && any_of_warpgroup(VOTE + id.index, softmax.is_huge(0) | softmax.is_huge(1)));
  }

  DEVICE bool sees_only_half(const TileIterator& iter) const {
    if constexpr (RULE != NONE) return false;
    const RowMask last = row_mask_of(a, item(), Row(item(), 0, id.first_row() + 63));
    return !iter.unmasked() && uniform(max(last.stop, last.sink_stop)) <= iter.first_key() + TILE_KEYS / 2;
  }

  // Attends to this item, and on through those after it that have rows here. Leaves `iter` at the first that has none.
  DEVICE void run(TileIterator& iter) {
    begin_item();
    if (LAST_TILE_FIRST && sees_only_half(iter)) attend_tile<false, TILE_KEYS / 2>(iter, true);
    else attend_tile<false>(iter, true);
    while (true) {
      ROLLED while (!iter.done()) {
        const int tiles = iter.unmasked_run();
        if (tiles > 0 && may_skip_max(iter)) {
          unmasked_loop(iter, tiles);
        } else if (tiles > 0 && !LAZY_MAX) {
          ROLLED for (int n = 0; n < tiles; n++) attend_tile<true>(iter, false, true);
        } else {
          attend_tile<true>(iter, false);
        }
      }
      iter = next_item();
      if (iter.done() || !has_rows()) break;

      // The new item's first tile goes with the old item's last P V, and only then is the old O complete.
      const Softmax previous = softmax;
      begin_item();
      if (LAST_TILE_FIRST && sees_only_half(iter)) attend_tile<true, TILE_KEYS / 2>(iter, true);
      else attend_tile<true>(iter, true);
      epilogue(a, item_slot(item_index - 1), id, o, previous);
    }

    // Drain the pipeline.
    issue_pending_pv(p_all_seen);
    wgmma_wait<0>(o);
    values.release();
    epilogue(a, item_slot(item_index - 1), id, o, softmax);
  }
};
