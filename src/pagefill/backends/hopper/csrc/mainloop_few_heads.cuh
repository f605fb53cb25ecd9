// The main loop for `key_indices` over a latent cache, with at most 16 heads. An item is then one token, whose rows
// would leave three quarters of a wgmma idle, and whose keys no other item shares. So this loop takes 16 rows with mma,
// and leaves shared memory to the keys.
//
// The first consumer holds Q in registers and computes S, a tile ahead of the second. Each of that one's warps takes
// the whole softmax, which is cheaper than exchanging it, and multiplies P by a quarter of V's columns.
#pragma once
#include "mainloop_wide.cuh"

struct MainloopFewHeads : MainloopWide {
  using MainloopWide::MainloopWide;

  // Each warp of the first consumer takes a slice of 16 keys, over a part of the channels.
  static constexpr int SLICES = TILE_KEYS / 16, PARTS = SLICES < 4 ? 4 / SLICES : 1;  // builds of wider tiles parse this too

  struct ValueWarp : ConsumerWarp {
    DEVICE u32 first_column() const { return index * (VALUE_WIDTH / 4); }
    DEVICE u32 first_key() const { return 0; }
  };

  // A lane's share of S, for 8 keys and one part.
  DEVICE float4& handed(u32 octet, u32 part) const {
    return in_shared<float4>(handoff.tile() + ((octet * PARTS + part) * 32 + lane()) * 16);
  }

  // S = Q K^T
  DEVICE void run_first_consumer(TileIterator& iter) {
    constexpr int STEPS = ceil_div(QK_STEPS, PARTS);
    const u32 slice = uniform(warp()) / PARTS, part = uniform(warp()) % PARTS;
    const auto has_step = [&](int i) { return (i + 1) * PARTS <= QK_STEPS || i * PARTS + part < QK_STEPS; };
    uint4 q[STEPS];
    UNROLL for (int i = 0; i < STEPS; i++) q[i] = queries.load(0, i * PARTS + part);
    __syncwarp();
    queries.release();
    ROLLED for (; !iter.done(); iter.step++) {
      float sums[2][8] = {};
      keys.wait_full();
      UNROLL for (int i = 0; i < STEPS; i++)
        if (has_step(i)) warp_multiply<KeyTile>(sums[i % 2], q[i], keys.tile(), 16 * slice, i * PARTS + part);
      __syncwarp();
      keys.release();
      handoff.wait_empty();
      UNROLL for (int octet = 0; octet < 2; octet++) {
        const auto sum = [&](int i) { return sums[0][4 * octet + i] + sums[1][4 * octet + i]; };
        handed(2 * slice + octet, part) = {sum(0), sum(1), sum(2), sum(3)};
      }
      arrive_warp(handoff.full());
      handoff.advance();
    }
  }

  DEVICE void receive(ScoreFragment& s) {
    handoff.wait_full();
    UNROLL for (int octet = 0; octet < 2 * SLICES; octet++) {
      UNROLL for (int part = 0; part < PARTS; part++) {
        const float4 four = handed(octet, part);
        const float terms[4] = {four.x, four.y, four.z, four.w};
        UNROLL for (int i = 0; i < 4; i++) s[4 * octet + i] = part ? s[4 * octet + i] + terms[i] : terms[i];
      }
    }
    __syncwarp();
    handoff.release();
  }

  DEVICE void run_second_consumer(TileIterator& iter) {
    const ValueWarp own{uniform(int(warp()))};
    float quarter[VALUE_WIDTH / 8] = {};  // of O
    queries.release();
    scores.begin_item(a, item(), own);
    softmax = {};
    ROLLED for (; !iter.done(); iter.step++) {
      // P = 2^(S - row_max)
      ScoreFragment s;
      receive(s);
      modify_scores(s, iter, false, own);
      online_softmax(s, quarter, iter);
      release_metadata();

      // O += P V. The tile has come, since S has.
      warp_pv(quarter, reinterpret_cast<const uint4 (&)[SLICES]>(p), values.tile(), own);
      __syncwarp();
      values.release();
    }
    epilogue(a, item(), own, quarter, softmax, GROUP > 8 || uniform(item().real_rows()) > 8);
  }

  // Attends to this item, and leaves `iter` at the next.
  DEVICE void run(TileIterator& iter) {
    if (id.index == 0) run_first_consumer(iter);
    else run_second_consumer(iter);
    iter = next_item();
  }
};
