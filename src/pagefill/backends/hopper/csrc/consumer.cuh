// What a consumer warpgroup holds, and the steps that the main loops share.
#pragma once
#include "epilogue.cuh"
#include "gemm.cuh"
#include "scores.cuh"
#include "scores_int8.cuh"
#include "tile_iterator.cuh"

struct Consumer {
  const Args& a;
  const ConsumerId id;
  Queries queries;
  KeyRing keys;
  ValueRing values;
  MetadataRing metadata;
  Choose<INT8_QK, Int8Scores, Scores> scores;
  Softmax softmax;
  OutputFragment o = {};
  u32 item_index = ~0u;  // among the block's items

  DEVICE Consumer(const Args& args, ConsumerId own) : a(args), id(own) {
    if (!WIDE_LOOP && id.index == CONSUMERS - 1) pass_turn(true);
  }

  DEVICE const Item& item() const { return item_slot(item_index); }

  // Waits for the next item and its queries.
  DEVICE TileIterator next_item() {
    queries.ring.wait_full();
    item_index++;
    queries.receive(has_few_rows() ? 0 : id.first_row() + warp() * 16);
    return TileIterator(item());
  }
  DEVICE bool has_few_rows() const {
    return FEW_ROWS_LOOP && uniform(item().real_rows() <= ConsumerWarp::ROWS & item().steps <= FEW_ROWS_STEPS);
  }
  // For this warpgroup's wgmmas.
  DEVICE bool has_rows() const {
    return !has_few_rows() && (SHARES_ROWS || uniform(item().real_rows()) > int(id.first_row()));
  }
  DEVICE void begin_item() {
    scores.begin_item(a, item(), id);
    softmax = {};
    // Rows past the request's end get P = 0, which costs the tensor cores least power.
    UNROLL for (int r = 0; r < 2; r++)
      if (!FP8_LOOP && int(id.row(r)) >= item().real_rows()) softmax.row_max[r] = -NO_MAX;
  }

  // Ping-pong: consumers with rows of their own take turns, so that one multiplies while another exponentiates. Once
  // out of step they stay so. With LAZY_MAX there is no time to spare, and only an item's first tile takes a turn.
  static DEVICE bool has_turn(bool first_tile) { return first_tile || !LAZY_MAX; }
  DEVICE void take_turn(bool first_tile) const {
    if (has_turn(first_tile)) barrier_sync(TURN + id.index, 256);
  }
  DEVICE void pass_turn(bool first_tile) const {
    if (has_turn(first_tile)) barrier_arrive(TURN + (id.index + 1) % CONSUMERS, 256);
  }

  // Before wgmma reads a tile that came by cp.async: one with unseen keys, or any if the build has no TMA loads.
  template <bool CONVERTED>
  static DEVICE void fence_cp_async(bool all_seen) {
    if (!CONVERTED && (BOX == 0 || !all_seen)) fence_async_proxy();
  }

  // Whether the tile needs no mask. With `key_indices`, this waits for the producer to say.
  DEVICE bool is_unmasked(const TileIterator& iter) const {
    if constexpr (!KEY_INDICES) return iter.unmasked();
    metadata.wait_full();
    bool seen = true;
    UNROLL for (u32 first = 0; first < TILE_KEYS; first += 32)
      seen &= in_shared<float>(metadata.tile() + KeyMetadata::SEEN + (first + lane()) % TILE_KEYS * 4) != 0;
    return __all_sync(ALL_LANES, seen);
  }

  // S = mask(options(S))
  template <int N>
  DEVICE void modify_scores(float (&s)[N], const TileIterator& iter, bool unmasked, auto who) const {
    const u32 first_key = iter.first_key() + who.first_key(), of_keys = metadata.tile() + who.first_key() * 4;
    if (HAS_METADATA && !(KEY_INDICES && unmasked)) metadata.wait_full();  // or `is_unmasked` has
    scores.apply(a, s, first_key, of_keys);
    if (INT8_QK || unmasked) return;
    if constexpr (KEY_INDICES) mask_columns(s, of_keys + KeyMetadata::SEEN);
    else apply_mask(a, s, item(), who, first_key);
  }

  // Rounds P from fp32 into `p`, with any scales of V. Returns this thread's share of the tile's row sum.
  template <int WORDS, int N>
  DEVICE PerRow round_p(u32 (&p)[WORDS], float (&p_fp32)[N], auto who) const {
    const PerRow tile_sum = thread_sum(p_fp32);
    if constexpr (V_SCALE_PER_KEY) scale_columns(p_fp32, metadata.tile() + KeyMetadata::V_SCALES + who.first_key() * 4);
    pack_p(p, p_fp32);
    return tile_sum;
  }

  DEVICE void release_keys(bool last_tile) {
    if constexpr (LATENT) keys.advance();  // it is released as V
    else keys.release();
    if (!Q_IN_REGISTERS && last_tile) queries.release();
  }
  DEVICE void release_metadata() {
    if constexpr (HAS_METADATA) {
      __syncwarp();
      metadata.release();
    }
  }

  // For an item that is too short to reach this warpgroup's rows: no arithmetic, but the rings and turns move on.
  DEVICE void skip_item(TileIterator& iter) {
    ROLLED for (; !iter.done(); iter.step++) {
      take_turn(iter.at_first());
      pass_turn(iter.at_first());
      keys.wait_full();
      release_keys(iter.at_last());
      if constexpr (HAS_METADATA) {
        metadata.wait_full();
        metadata.release();
      }
      values.wait_full();
      values.release();
    }
  }
};
