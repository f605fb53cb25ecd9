// What a consumer warpgroup holds, and the moves that its loops are made of.
#pragma once
#include "output.cuh"
#include "products.cuh"
#include "scores.cuh"

struct Consumer {
  const Args& a;
  const Seat seat;
  Queries queries;
  KeyRing keys;
  ValueRing values;
  NoteRing notes;
  Scores scores;
  Softmax softmax;
  OutputFragment o = {};
  u32 n = ~0u;  // the block's items before this one

  DEVICE Consumer(const Args& args, Seat own) : a(args), seat(own) {
    if (!RELAYS && seat.index == CONSUMERS - 1) pass_turn(true);
  }

  DEVICE const Item& item() const { return item_slot(n); }

  // Waits for the next item and its queries.
  DEVICE Walk receive() {
    queries.receive(seat);
    n++;
    return Walk(item());
  }
  DEVICE bool has_rows() const { return SHARES_ROWS || uniform(item().real_rows()) > int(seat.first_row()); }
  DEVICE void open() {
    scores.open(a, item(), seat), softmax = {};
    // Rows past the request's end get weights of 0, which cost the tensor cores least power.
    UNROLL for (int r = 0; r < 2; r++)
      if (!FOLDS && int(seat.row(r)) >= item().real_rows()) softmax.peak[r] = -NO_PEAK;
  }

  // Consumers with rows of their own take turns, so that one multiplies while another exponentiates. Once out of step
  // they stay so, and the lazy loop, which cannot spare the time, takes a turn only for the tile that opens an item.
  static DEVICE bool has_turn(bool opens) { return opens || !LAZY; }
  DEVICE void take_turn(bool opens) const {
    if (has_turn(opens)) meet(TURN + seat.index, 256);
  }
  DEVICE void pass_turn(bool opens) const {
    if (has_turn(opens)) signal(TURN + (seat.index + 1) % CONSUMERS, 256);
  }

  // Tiles that are not whole, or that no box fits, come by `copy_async`.
  template <bool CONVERTED>
  static DEVICE void order_copies(bool whole) {
    if (!CONVERTED && (BOX == 0 || !whole)) fence_for_tensor_cores();
  }

  template <int N>
  DEVICE void score(float (&s)[N], const Walk& walk, bool unmasked) const {
    if constexpr (HAS_NOTES) notes.await_full();
    scores.shape(a, s, walk.first_key(), notes.tile());
    if (!unmasked) mask(a, s, item(), seat, walk.first_key());
  }

  // Rounds the weights into `p`, with any scales of V, and returns this thread's sums.
  template <int N>
  DEVICE PerRow round_weights(WeightFragment& p, float (&weights)[N]) const {
    const PerRow added = own_sum(weights);
    if constexpr (KEYED_V) scale_columns(weights, notes.tile() + Notes::V_SCALES);
    narrow(p, weights);
    return added;
  }

  DEVICE void release_keys(bool last) {
    if constexpr (LATENT) keys.advance();  // it is released as V
    else keys.release();
    if (!Q_IN_REGISTERS && last) queries.release();
  }
  DEVICE void release_notes() {
    if constexpr (HAS_NOTES) __syncwarp(), notes.release();
  }

  // For an item that is too short to reach this warpgroup's rows: no arithmetic, but the rings and turns move on.
  DEVICE void sit_out(Walk& walk) {
    ROLLED for (; !walk.done(); walk.step++) {
      take_turn(walk.at_first()), pass_turn(walk.at_first());
      keys.await_full(), release_keys(walk.at_last());
      if constexpr (HAS_NOTES) notes.await_full(), notes.release();
      values.await_full(), values.release();
    }
  }
};
