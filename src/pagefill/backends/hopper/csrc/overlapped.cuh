// The loop for 16-bit weights. O stays in the tensor cores' accumulator, and each tile's softmax hides behind the
// P V of the tile before. That tile may belong to the item before, so the pipeline does not drain between items.
#pragma once
#include "consumer.cuh"

struct Overlapped : Consumer {
  using Consumer::Consumer;

  WeightFragment p;      // the weights whose product with V is still due
  bool p_whole = false;  // whether their tile is whole

  // One tile, whose K has arrived. FOLLOWS: there is a P V to do. OPENS: it is the item's first.
  // `settle(raised, shrink)` runs when O is free.
  template <bool FOLLOWS, bool OPENS, class Settle>
  DEVICE void step(Walk& walk, Settle settle) {
    const bool solid = walk.solid(), eager = !LAZY || OPENS || !solid;
    ScoreFragment s;
    order_copies<CONVERTS_KEYS>(walk.whole());
    take_turn();
    start_scores(s, queries, keys.tile(), seat), commit_products();
    if constexpr (FOLLOWS) start_due_values();
    pass_turn();
    await_products<FOLLOWS>(s);
    if constexpr (!LAZY) release_keys(walk);

    const PerRow multiplier = scores.multiplier(a);
    PerRow shrink, added;
    const auto weigh = [&](bool is_solid, bool raises) {
      score(s, walk, is_solid);
      if (raises) shrink = softmax.raise_peak(highest_scores(s, multiplier));
      exponentiate(s, multiplier, softmax.peak);
      added = own_sum(s);
    };
    weigh(solid, eager);

    // The sums are used here, and the wait for K ends a basic block. Without both, ptxas moves the exponentials
    // below the wait for P V, and the overlap is gone.
    bool redoes = false;
    if constexpr (LAZY && !OPENS) redoes = any_of_warpgroup(VOTE + seat.index, Softmax::outgrown(added)) && !eager;
    else complete(added[0] + added[1]);
    if (!walk.at_last()) (LAZY ? keys.next() : keys).await_full();
    if constexpr (FOLLOWS) await_products<0>(o), values.release();
    if (redoes) {
      start_scores(s, queries, keys.tile(), seat), commit_products(), await_products<0>(s);
      weigh(true, true);
    }
    if constexpr (LAZY) release_keys(walk);

    softmax.sum[0] += added[0], softmax.sum[1] += added[1];
    if constexpr (KEYED_V) scale_columns(s, notes.tile() + Notes::V_SCALES);
    release_notes();
    narrow(p, s), p_whole = walk.whole();
    settle(eager || redoes, shrink);
    walk.step++;
  }

  DEVICE void start_due_values() {
    values.await_full(), order_copies<CONVERTS_VALUES>(p_whole);
    start_values<true>(o, p, values.tile(), seat.first_column()), commit_products();
  }

  // Attends to this item, and on through those after it that have rows here. Leaves `walk` at the first that has none.
  DEVICE void attend(Walk& walk) {
    open(), keys.await_full();
    step<false, true>(walk, [](bool, PerRow) {});
    while (true) {
      ROLLED while (!walk.done())
        step<true, false>(walk, [&](bool raised, PerRow shrink) {
          if (raised) rescale(o, shrink);
        });
      walk = receive();
      if (walk.done() || !has_rows()) break;
      const Softmax ended = softmax;
      open(), keys.await_full();
      step<true, true>(walk, [&](bool, PerRow) { finish(a, item_slot(n - 1), seat, o, ended); });
    }
    start_due_values(), await_products<0>(o), values.release();
    finish(a, item_slot(n - 1), seat, o, softmax);
  }
};
