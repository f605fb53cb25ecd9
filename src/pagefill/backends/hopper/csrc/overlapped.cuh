// The loop for 16-bit weights. A consumer starts a tile's Q K^T together with the P V of the tile before, and the
// softmax then hides behind that P V and the other consumers' products. The tile before may belong to the item
// before, so the pipeline does not drain between items.
#pragma once
#include "consumer.cuh"

struct Overlapped : Consumer {
  using Consumer::Consumer;
  static_assert(!LAZY || (STAGES > 2 && !HAS_NOTES));

  WeightFragment p;  // the weights whose product with V is still due
  bool p_whole;      // whether their tile is whole

  DEVICE void start_due_values() { start_values<true>(o, p, values.tile(), seat.first_column()); }

  // Turns the scores into weights in `p`, and returns this thread's sums. `p` is not free until P V has ended, so
  // as many exponentials as take that long come first. Then `pause(their sum)` awaits it, and the rounding hides
  // among the rest.
  template <int N, class Pause>
  DEVICE PerRow weigh(float (&s)[N], Pause pause) {
    constexpr int MEANWHILE = min_of(TILE_KEYS / 2, round_up(TILE_KEYS * OWN_WIDTH / 600, 4));
    exponentiate<0, MEANWHILE>(s, scores.multiplier(a), softmax.peak);
    const PerRow so_far = own_sum<MEANWHILE>(s);
    pause(fminf(so_far[0], so_far[1]));
    exponentiate<MEANWHILE>(s, scores.multiplier(a), softmax.peak);
    return round_weights(p, s);
  }

  // Any tile, or its first KEYS if no row here sees the others, together with the due P V if there is one.
  // Returns the factor by which O must shrink.
  template <bool DUE, int KEYS = TILE_KEYS>
  DEVICE PerRow attend_tile(Walk& walk, bool opens) {
    float s[KEYS / 2];
    if constexpr (DUE) await_both(keys, values);
    else keys.await_full();
    order_copies<CONVERTS_KEYS>(walk.whole() && (!DUE || p_whole));
    take_turn(opens);
    start_scores(s, queries, keys.tile(), seat);
    if constexpr (DUE) start_due_values();
    pass_turn(opens);
    await_products<DUE>(s);
    return take_softmax<DUE>(s, walk);
  }

  // With a mask and a maximum.
  template <bool DUE, int N>
  DEVICE PerRow take_softmax(float (&s)[N], Walk& walk, bool known_unmasked = false) {
    release_keys(walk.at_last());
    score(s, walk, known_unmasked || walk.unmasked());
    const PerRow shrink = softmax.raise_peak(highest_scores(s, scores.multiplier(a)));
    p_whole = walk.whole();
    softmax.add(weigh(s, [&](float sum) {
      if constexpr (DUE) complete(sum), await_products<0>(o), values.release();
    }));
    release_notes(), walk.step++;
    return shrink;
  }

  // A run of unmasked tiles, with no mask and no maximum. Each tile's sums show afterwards whether it outgrew the
  // peak, so its K is held until then; the first that did is redone, and ends the run.
  //
  // The loop is as fast as one consumer's own chain of work, where each wait or vote costs 50 to 200 cycles. So
  // they stand where the warp would idle anyway: among the exponentials, or while the next Q K^T runs.
  DEVICE void cruise(Walk& walk, int tiles) {
    const int start = walk.step, stop = start + tiles;
    ScoreFragment s;
    KeyRing held = keys;
    PerRow added{0, 0};
    const auto outgrown = [&] { return any_of_warpgroup(VOTE + seat.index, Softmax::outgrown(added)); };
    await_both(keys, values), order_copies<CONVERTS_KEYS>(p_whole);
    ROLLED do {
      pin(p), start_scores(s, queries, keys.tile(), seat);
      if (outgrown()) {
        await_products<0>(s);
        break;
      }
      held.release_if(walk.step != start), softmax.add(added);
      values.await_full(), order_copies<CONVERTS_VALUES>(true);
      start_due_values(), await_products<1>(s);
      score(s, walk, true);
      held = keys, keys.advance(), walk.step++;
      added = weigh(s, [&](float sum) {
        keys.await_full_after(sum), order_copies<CONVERTS_KEYS>(true);
        await_products<0>(o), values.release();
      });
    } while (walk.step < stop);

    p_whole = true;
    if (!outgrown()) return held.release(), softmax.add(added);
    keys = held, walk.step--;
    start_scores(s, queries, keys.tile(), seat), await_products<0>(s);
    rescale(o, take_softmax<false>(s, walk, true));
  }

  DEVICE bool sees_only_half(const Walk& walk) const {
    if constexpr (RULE != NONE) return false;
    const RowMask last = row_mask_of(a, item(), Row(item(), 0, seat.first_row() + 63));
    return uniform(max(last.stop, last.sink_stop)) <= walk.first_key() + TILE_KEYS / 2;
  }

  // Attends to this item, and on through those after it that have rows here. Leaves `walk` at the first that has none.
  DEVICE void attend(Walk& walk) {
    open(), attend_tile<false>(walk, true);
    while (true) {
      ROLLED while (!walk.done()) {
        if (const int tiles = walk.unmasked_run(); LAZY && tiles > 0) cruise(walk, tiles);
        else rescale(o, attend_tile<true>(walk, false));
      }
      walk = receive();
      if (walk.done() || !has_rows()) break;
      const Softmax ended = softmax;
      open();
      if (LAST_FIRST && sees_only_half(walk)) attend_tile<true, TILE_KEYS / 2>(walk, true);
      else attend_tile<true>(walk, true);
      finish(a, item_slot(n - 1), seat, o, ended);
    }
    values.await_full(), order_copies<CONVERTS_VALUES>(p_whole);
    start_due_values(), await_products<0>(o), values.release();
    finish(a, item_slot(n - 1), seat, o, softmax);
  }
};
