// The main loop for a 16-bit P at head sizes above 256, where two consumers share rows. The first computes S and the
// softmax, and hands P to the second through shared memory; then each multiplies P by its half of V's columns.
//
// Shared memory holds only two such tiles, so a tile is finished before the next is begun, and its stage is free
// for all of the next one's time.
#pragma once
#include "consumer.cuh"

struct MainloopWide : Consumer {
  using Consumer::Consumer;

  HandoffRing handoff;
  PFragment p;

  // Both consumers' threads have the same rows, so each thread has its own slot, in chunks 128 threads apart.
  DEVICE u32 chunk(int i) const { return handoff.tile() + i * 128 * 16 + thread() * 16; }
  DEVICE PerRow& row_numbers() const { return in_shared<PerRow>(handoff.tile() + 128 * TILE_KEYS + thread() * 8); }

  // The first CHUNKS of `p`, and a number for each row.
  template <int CHUNKS>
  DEVICE void send(PerRow numbers) {
    UNROLL for (int i = 0; i < CHUNKS; i++) store_chunk(chunk(i), {p[4 * i], p[4 * i + 1], p[4 * i + 2], p[4 * i + 3]});
    row_numbers() = numbers;
    arrive_warp(handoff.full());
    handoff.advance();
  }
  template <int CHUNKS>
  DEVICE PerRow receive() {
    handoff.wait_full();
    UNROLL for (int i = 0; i < CHUNKS; i++) {
      const uint4 c = load_chunk(chunk(i));
      p[4 * i] = c.x, p[4 * i + 1] = c.y, p[4 * i + 2] = c.z, p[4 * i + 3] = c.w;
    }
    const PerRow numbers = row_numbers();
    __syncwarp();
    handoff.release();
    return numbers;
  }

  // p = 2^(S - row_max), leaving S as it is. Returns this thread's share of the tile's row sum.
  DEVICE PerRow compute_p(const ScoreFragment& s) {
    ScoreFragment p_fp32;
    UNROLL for (int i = 0; i < TILE_KEYS / 2; i++) p_fp32[i] = s[i];
    PerRow multiplier = scores.multiplier(a), row_max = softmax.row_max;
    bound_rounding(multiplier, row_max);
    exponentiate(p_fp32, multiplier, row_max);
    return round_p(p, p_fp32, id);
  }

  // Takes a maximum for the true row max, or if P overflows without one, as it always would with ALiBi.
  // Returns the correction, which `own_o` has had.
  template <int N>
  DEVICE PerRow online_softmax(const ScoreFragment& s, float (&own_o)[N], const TileIterator& iter) {
    const bool takes_max = MAX_ALWAYS_MOVES || iter.true_max;
    PerRow correction{1, 1};
    PerRow tile_sum = takes_max ? PerRow{} : compute_p(s);
    if (takes_max || __any_sync(ALL_LANES, Softmax::overflowed(tile_sum))) {
      correction = softmax.update_max(scaled_max(s, scores.multiplier(a)), iter.true_max);
      scale_rows(own_o, correction);
      tile_sum = compute_p(s);
    }
    softmax.update_sum(tile_sum);
    return correction;
  }

  DEVICE void run_first_consumer(TileIterator& iter) {
    begin_item();
    keys.wait_full();
    ROLLED for (; !iter.done(); iter.step++) {
      // S = Q K^T
      ScoreFragment s;
      fence_cp_async<CONVERTS_KEYS>(iter.all_seen());
      issue_qk(s, queries, keys.tile(), id);
      handoff.wait_empty();
      const bool unmasked = is_unmasked(iter);
      wgmma_wait<0>(s);
      release_keys(iter.at_last());

      // P = 2^(S - row_max)
      modify_scores(s, iter, unmasked, id);
      const PerRow correction = online_softmax(s, o, iter);

      // O += P V, for the left half of V
      if constexpr (!LATENT) {
        values.wait_full();
        fence_cp_async<CONVERTS_VALUES>(iter.all_seen());
      }
      issue_pv<true>(o, p, values.tile(), 0);
      send<PV_STEPS>(correction);
      release_metadata();
      if (!iter.at_last()) keys.wait_full();
      wgmma_wait<0>(o);
      values.release();
    }
    handoff.wait_empty();
    send<0>(softmax.row_max);
    handoff.wait_empty();
    send<0>(softmax.row_sum);
  }

  DEVICE void run_second_consumer(TileIterator& iter) {
    queries.release();
    ROLLED for (; !iter.done(); iter.step++) {
      // O = correction * O + P V, for the right half of V
      values.wait_full();
      fence_cp_async<LATENT ? CONVERTS_KEYS : CONVERTS_VALUES>(iter.all_seen());
      rescale(o, receive<PV_STEPS>());
      issue_pv<true>(o, p, values.tile(), OWN_WIDTH);
      wgmma_wait<0>(o);
      values.release();
    }
    softmax.row_max = receive<0>();
    softmax.row_sum = receive<0>();
  }

  // Attends to this item, and leaves `iter` at the next.
  DEVICE void run(TileIterator& iter) {
    if (id.index == 0) run_first_consumer(iter);
    else run_second_consumer(iter);
    epilogue(a, item(), id, o, softmax);
    iter = next_item();
  }
};
