// The loop for 16-bit weights. In its turn a consumer starts this tile's Q K^T and the P V of the tile before; the
// softmax then hides behind that P V and the other consumer's turn. The tile before may belong to the item before, so the
// pipeline does not drain between items.
#pragma once
#include "consumer.cuh"

struct Overlapped : Consumer {
  using Consumer::Consumer;

  ScoreFragment s;
  WeightFragment p;  // the weights whose product with V is still due
  bool p_whole;      // whether their tile is whole

  // Leaves this tile's scores in `s`, and P V running.
  DEVICE void multiply(bool whole) {
    order_copies<CONVERTS_KEYS>(whole);
    take_turn();
    start_next_scores(s), start_due_values();
    pass_turn();
    await_products<1>(s);
  }
  DEVICE void start_due_values() { start_values<true>(o, p, values.tile(), seat.first_column()), commit_products(); }
  DEVICE void await_values() { await_products<0>(o), values.release(); }

  DEVICE PerRow raise_peak() { return softmax.raise_peak(highest_scores(s, scores.multiplier(a))); }

  // Turns the scores into weights in `p`, and returns this thread's sums. `p` is not free until P V has ended, so
  // as many exponentials as take that long come first. Then `pause(their sum)` awaits it, and the rounding hides
  // among the rest.
  template <class Pause>
  DEVICE PerRow weigh(Pause pause) {
    constexpr int MEANWHILE = min_of(TILE_KEYS / 2, round_up(TILE_KEYS * OWN_WIDTH / 420, 4));
    exponentiate<0, MEANWHILE>(s, scores.multiplier(a), softmax.peak);
    const PerRow so_far = own_sum<MEANWHILE>(s);
    pause(fminf(so_far[0], so_far[1]));
    exponentiate<MEANWHILE>(s, scores.multiplier(a), softmax.peak);
    const PerRow added = own_sum(s);
    if constexpr (KEYED_V) scale_columns(s, notes.tile() + Notes::V_SCALES);
    narrow(p, s);
    return added;
  }
  DEVICE void accept(Walk& walk, PerRow added) {
    softmax.sum[0] += added[0], softmax.sum[1] += added[1];
    release_notes();
    walk.step++;
  }

  // Any tile. `settle(shrink)` runs once O is free.
  template <class Settle>
  DEVICE void step(Walk& walk, Settle settle) {
    await_both(keys, values);
    multiply(walk.whole() && p_whole), release_keys(walk.at_last());
    score(s, walk, walk.solid());
    const PerRow shrink = raise_peak();
    p_whole = walk.whole();
    accept(walk, weigh([&](float sum) { complete(sum), await_values(); }));
    settle(shrink);
  }

  // A run of solid tiles, with no mask and no maximum. A consumer's own chain of work only just fits in the time
  // that the tensor cores take, and each branch or dependent address adds tens of cycles, so this loop holds
  // nothing else.
  DEVICE void cruise(Walk& walk, int tiles) {
    const int stop = walk.step + tiles;
    await_both(keys, values);
    ROLLED do {
      multiply(true), score(s, walk, true);
      const PerRow added = weigh([&](float sum) { await_both(keys.next(), values.next(), sum), await_values(); });
      if (any_of_warpgroup(VOTE + seat.index, Softmax::outgrown(added))) return redo(walk);
      keys.release(), accept(walk, added);
    } while (walk.step < stop);
  }
  DEVICE void redo(Walk& walk) {
    start_next_scores(s), await_products<0>(s), keys.release();
    score(s, walk, true);
    rescale(o, raise_peak());
    accept(walk, weigh([](float) {}));
  }

  // Attends to this item, and on through those after it that have rows here. Leaves `walk` at the first that has none.
  DEVICE void attend(Walk& walk) {
    begin(walk);
    while (true) {
      ROLLED while (!walk.done()) {
        if (const int tiles = walk.solid_run(); LAZY && p_whole && tiles > 0) cruise(walk, tiles);
        else step(walk, [&](PerRow shrink) { rescale(o, shrink); });
      }
      walk = receive();
      if (walk.done() || !has_rows()) break;
      const Softmax ended = softmax;
      open();
      step(walk, [&](PerRow) { finish(a, item_slot(n - 1), seat, o, ended); });
    }
    values.await_full(), order_copies<CONVERTS_VALUES>(p_whole);
    start_due_values(), await_values();
    finish(a, item_slot(n - 1), seat, o, softmax);
  }

  // A first tile with no P V before it.
  DEVICE void begin(Walk& walk) {
    open(), keys.await_full(), order_copies<CONVERTS_KEYS>(walk.whole());
    take_turn();
    start_next_scores(s);
    pass_turn();
    await_products<0>(s), release_keys(walk.at_last());
    score(s, walk, walk.solid());
    raise_peak(), p_whole = walk.whole();
    accept(walk, weigh([](float) {}));
  }
};
