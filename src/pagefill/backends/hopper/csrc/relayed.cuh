// The loop for 16-bit weights where two consumers share rows. The first takes the scores and the softmax, and
// relays its weights to the second; then each multiplies them by its half of V.
//
// Shared memory holds only two such tiles, so a tile is finished before the next is begun, and its stage is free
// for all of the next one's time.
#pragma once
#include "consumer.cuh"

struct Relayed : Consumer {
  using Consumer::Consumer;

  RelayRing relay;
  WeightFragment p;

  // Both consumers' threads have the same rows, so each thread has its own place, in chunks 128 threads apart.
  DEVICE u32 chunk(int i) const { return relay.tile() + i * 128 * 16 + thread() * 16; }
  DEVICE PerRow& row_numbers() const { return in_shared<PerRow>(relay.tile() + 128 * TILE_KEYS + thread() * 8); }

  // The first CHUNKS of `p`, and a number for each row.
  template <int CHUNKS>
  DEVICE void hand_over(PerRow numbers) {
    UNROLL for (int i = 0; i < CHUNKS; i++) store_chunk(chunk(i), {p[4 * i], p[4 * i + 1], p[4 * i + 2], p[4 * i + 3]});
    row_numbers() = numbers;
    arrive_together(relay.full()), relay.advance();
  }
  template <int CHUNKS>
  DEVICE PerRow take_over() {
    relay.await_full();
    UNROLL for (int i = 0; i < CHUNKS; i++) {
      const uint4 c = load_chunk(chunk(i));
      p[4 * i] = c.x, p[4 * i + 1] = c.y, p[4 * i + 2] = c.z, p[4 * i + 3] = c.w;
    }
    const PerRow numbers = row_numbers();
    __syncwarp(), relay.release();
    return numbers;
  }

  // Leaves the weights in `p` and the scores as they are, and returns this thread's sums.
  DEVICE PerRow weigh(const ScoreFragment& s) {
    ScoreFragment weights;
    UNROLL for (int i = 0; i < TILE_KEYS / 2; i++) weights[i] = s[i];
    exponentiate(weights, scores.multiplier(a), softmax.peak);
    return round_weights(p, weights);
  }

  // Takes a maximum only if the sums show that the peak was outgrown, as it always is with ALiBi.
  // Returns the factor by which O has shrunk.
  DEVICE PerRow take_softmax(const ScoreFragment& s) {
    PerRow shrink{1, 1}, added = ALIBI ? PerRow{} : weigh(s);
    if (ALIBI || __any_sync(ALL_LANES, Softmax::outgrown(added))) {
      shrink = softmax.raise_peak(highest_scores(s, scores.multiplier(a)));
      added = weigh(s), rescale(o, shrink);
    }
    softmax.add(added);
    return shrink;
  }

  DEVICE void lead(Walk& walk) {
    open(), keys.await_full();
    ROLLED for (; !walk.done(); walk.step++) {
      ScoreFragment s;
      order_copies<CONVERTS_KEYS>(walk.whole());
      start_scores(s, queries, keys.tile(), seat);
      relay.await_empty(), await_products<0>(s);
      release_keys(walk.at_last());
      score(s, walk, walk.unmasked());
      const PerRow shrink = take_softmax(s);
      release_notes();
      if constexpr (!LATENT) values.await_full(), order_copies<CONVERTS_VALUES>(walk.whole());
      start_values<true>(o, p, values.tile(), 0);
      hand_over<VALUE_DEPTH>(shrink);
      if (!walk.at_last()) keys.await_full();
      await_products<0>(o), values.release();
    }
    relay.await_empty(), hand_over<0>(softmax.peak);
    relay.await_empty(), hand_over<0>(softmax.sum);
  }

  DEVICE void follow(Walk& walk) {
    queries.release();
    ROLLED for (; !walk.done(); walk.step++) {
      values.await_full(), order_copies<LATENT ? CONVERTS_KEYS : CONVERTS_VALUES>(walk.whole());
      rescale(o, take_over<VALUE_DEPTH>());
      start_values<true>(o, p, values.tile(), OWN_WIDTH);
      await_products<0>(o), values.release();
    }
    softmax.peak = take_over<0>(), softmax.sum = take_over<0>();
  }

  // Attends to this item, and leaves `walk` at the next.
  DEVICE void attend(Walk& walk) {
    if (seat.index == 0) lead(walk);
    else follow(walk);
    finish(a, item(), seat, o, softmax);
    walk = receive();
  }
};
