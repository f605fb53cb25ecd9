// What follows from a build's constants. Those are in the generated build.cuh; build.py says what each means.
#pragma once
#include "basics.cuh"
#include "build.cuh"

constexpr int Q_BYTES = bytes_of(Q_TYPE), KV_BYTES = bytes_of(KV_TYPE);
constexpr bool FP8_PRODUCTS = Q_BYTES == 1;
constexpr bool WIDENS = Q_BYTES > KV_BYTES;

// A chunk is 16 bytes, and a tensor core instruction is two chunks deep.
constexpr int KEYS_PER_CHUNK = 16 / KV_BYTES;
constexpr int SCORE_DEPTH = ceil_div(HEAD_SIZE * Q_BYTES, 32);
constexpr int VALUE_DEPTH = TILE_KEYS * Q_BYTES / 32;

// One warpgroup loads and the others attend. Each of those takes 64 rows, unless O is too wide for one's registers:
// then two take the same rows, and half of the columns each.
// Widening an FP8 cache takes as long as attending to it, so it has a warpgroup of its own.
constexpr bool SHARES_ROWS = TILE_ROWS == 64;
constexpr int CONSUMERS = SHARES_ROWS ? 2 : TILE_ROWS / 64, THREADS = 128 * WARPGROUPS;
static_assert(WARPGROUPS == 1 + CONSUMERS + WIDENS);
constexpr int OWN_WIDTH = SHARES_ROWS ? VALUE_WIDTH / CONSUMERS : VALUE_WIDTH;

constexpr int WIDENER_REGISTERS = WIDENS ? 96 - PRODUCER_REGISTERS : 0;
constexpr int ALL_REGISTERS = 512 / WARPGROUPS / 8 * 8 * WARPGROUPS;  // of one thread from each warpgroup
constexpr int CONSUMER_REGISTERS = (ALL_REGISTERS - PRODUCER_REGISTERS - WIDENER_REGISTERS) / CONSUMERS;

constexpr bool VALUES_TRAIL = !FOLDS && !RELAYS;  // a V is used with the next K, as in overlapped.cuh

// An item's first tile needs a maximum, and its last needs that and a mask. Starting with the last makes them one.
// A model's first key often scores far above the rest, though, and would outgrow fp16 weights' peak every time.
constexpr bool LAST_FIRST = LAZY && Q_IN_REGISTERS && Q_TYPE == BFLOAT16 && !INVARIANT;

constexpr bool KEYED_K = K_SCALE == TOKEN, KEYED_V = V_SCALE == TOKEN;
constexpr bool KEYED_POSITIONS = ALIBI && RULE == TREE_MASK;
constexpr bool HAS_NOTES = KEYED_K || KEYED_V || KEYED_POSITIONS;

// For FP8 products, each consumer's channels of V are followed by this many of ones, which give the sum of the
// weights. Weights that carry V's scales cannot give it.
constexpr int ONES = FP8_PRODUCTS && !KEYED_V ? 8 : 0;

enum NamedBarrier { TURN = 1, VOTE = TURN + CONSUMERS, ALL_PRODUCERS = VOTE + CONSUMERS, ALL_CONSUMERS };
