// The main loop for a short item of at most 16 rows, such as a decode. A wgmma has 64 rows, and would leave all of the
// softmax and the epilogue to one warp. Here every consumer warp takes the same 16 rows, with mma: a slice of the
// tile's keys for S and P, and then a slice of V's columns for O. So each runs, and fetches, less than half the code.
#pragma once
#include "consumer.cuh"

struct MainloopFewRows {
  static constexpr int KEY_SLICES = TILE_KEYS / 16;

  // What a warp tells the others, lane by lane. It overwrites the warp's slice of K, which no other reads.
  struct Shared {
    uint4 p[32];
    float2 tile_max[32], tile_sum[32];
  };

  Consumer& c;
  const ConsumerWarp id;
  float o[ConsumerWarp::WIDTH / 2] = {};

  DEVICE explicit MainloopFewRows(Consumer& consumer) : c(consumer), id{consumer_warp()} {}

  DEVICE Shared& shared(int slice) const { return in_shared<Shared>(c.keys.tile() + KeyTile::at(16 * slice, 0)); }
  DEVICE bool has_keys() const { return KEY_SLICES == 4 * CONSUMERS || id.index < KEY_SLICES; }
  DEVICE bool has_columns() const { return id.first_column() < VALUE_WIDTH; }
  static DEVICE void wait_for_all_warps() { barrier_sync(ALL_CONSUMERS, 128 * CONSUMERS); }

  // Returns the correction, by which O must be multiplied.
  DEVICE PerRow online_softmax(const TileIterator& iter) {
    float s[8];
    c.keys.wait_full();
    if (has_keys()) {
      warp_qk(s, c.queries, c.keys.tile(), id);
      c.modify_scores(s, iter, iter.unmasked(), id);
      const PerRow own_max = scaled_max(s, c.scores.multiplier(c.a));
      shared(id.index).tile_max[lane()] = {own_max[0], own_max[1]};
    }
    wait_for_all_warps();

    PerRow tile_max{minus_infinity(), minus_infinity()};
    UNROLL for (int slice = 0; slice < KEY_SLICES; slice++) {
      const float2 theirs = shared(slice).tile_max[lane()];
      tile_max = {fmaxf(tile_max[0], theirs.x), fmaxf(tile_max[1], theirs.y)};
    }
    const PerRow correction = c.softmax.update_max(tile_max, true);
    if (has_keys()) {
      PerRow multiplier = c.scores.multiplier(c.a), row_max = c.softmax.row_max;
      if constexpr (!ALIBI) bound_rounding(multiplier, row_max);
      exponentiate(s, multiplier, row_max);
      u32 p[4];
      const PerRow own_sum = c.round_p(p, s, id);
      shared(id.index).p[lane()] = {p[0], p[1], p[2], p[3]};
      shared(id.index).tile_sum[lane()] = {own_sum[0], own_sum[1]};
    }
    wait_for_all_warps();
    return correction;
  }

  // Attends to this item, and leaves `iter` at its end.
  DEVICE void run(TileIterator& iter) {
    c.scores.begin_item(c.a, c.item(), id);
    c.softmax = {};
    ROLLED for (; !iter.done(); iter.step++) {
      scale_rows(o, online_softmax(iter));

      uint4 p[KEY_SLICES];
      UNROLL for (int slice = 0; slice < KEY_SLICES; slice++) {
        const float2 sum = shared(slice).tile_sum[lane()];
        c.softmax.update_sum({sum.x, sum.y});
        p[slice] = shared(slice).p[lane()];
      }
      fence_async_proxy();  // TMA may overwrite what the warps shared
      __syncwarp();
      c.release_keys(iter.at_last());
      c.release_metadata();

      c.values.wait_full();
      if (has_columns()) warp_pv(o, p, c.values.tile(), id);
      __syncwarp();
      c.values.release();
    }
    if (has_columns()) epilogue(c.a, c.item(), id, o, c.softmax, uniform(c.item().real_rows()) > 8);
  }
};
