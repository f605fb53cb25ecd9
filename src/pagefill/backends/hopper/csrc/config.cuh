// What follows from a build's constants. Those are in the generated build.cuh; build.py says what each means.
#pragma once
#include "basics.cuh"
#include "build.cuh"

constexpr int Q_BYTES = bytes_of(Q_TYPE), KV_BYTES = bytes_of(KV_TYPE);
constexpr bool FP8_MMA = Q_BYTES == 1;
// The two launches of `mixed_precision`. The first takes distant keys from a quantised copy, in which V is e4m3.
// The second, which has MIXED_PRECISION, skips those, and adds to the result of the first.
constexpr bool INT8_QK = Q_TYPE == INT8;
constexpr bool HAS_SINK_TILES = WINDOW || MIXED_PRECISION;
constexpr bool WIDENS = Q_BYTES > KV_BYTES;  // an FP8 cache is converted to the 16 bits of q

// A chunk is 16 bytes. One wgmma reduces over two chunks, so Q K^T and P V each take this many steps.
constexpr int KEYS_PER_CHUNK = 16 / KV_BYTES;
constexpr int QK_STEPS = ceil_div(HEAD_SIZE * Q_BYTES, 32);
constexpr int PV_STEPS = TILE_KEYS * Q_BYTES / 32;

// A packed token is its quantised channels, their scales, and its other channels in 16 bits.
constexpr int PLAIN_AT = PACKED_CHANNELS + PACKED_CHANNELS / SCALE_BLOCK * 4;
constexpr int KEY_BYTES = PACKED_CHANNELS ? PLAIN_AT + (HEAD_SIZE - PACKED_CHANNELS) * 2 : HEAD_SIZE * KV_BYTES;

// One warpgroup loads and the others attend. Each of those takes 64 rows, unless O is too wide for one's registers:
// then two take the same rows, and half of the columns each.
// Widening an FP8 cache takes as long as attending to it, so it has a warpgroup of its own.
constexpr bool SHARES_ROWS = TILE_ROWS <= 64;
constexpr bool FEW_HEADS_LOOP = TILE_ROWS == 16;  // in the wide loop's place, with its rings
constexpr int CONSUMERS = SHARES_ROWS ? 2 : TILE_ROWS / 64, THREADS = 128 * WARPGROUPS;
static_assert(WARPGROUPS == 1 + CONSUMERS + WIDENS);
constexpr int OWN_WIDTH = SHARES_ROWS ? VALUE_WIDTH / CONSUMERS : VALUE_WIDTH;

constexpr int WIDENER_REGISTERS = WIDENS ? (FEW_HEADS_LOOP ? 128 : 96) - PRODUCER_REGISTERS : 0;
constexpr int ALL_REGISTERS = 512 / WARPGROUPS / 8 * 8 * WARPGROUPS;  // of one thread from each warpgroup
constexpr int CONSUMER_REGISTERS = (ALL_REGISTERS - PRODUCER_REGISTERS - WIDENER_REGISTERS) / CONSUMERS;

constexpr bool V_LAGS_K = !FP8_LOOP && !WIDE_LOOP;  // a V tile is used with the next K tile; see mainloop_16bit.cuh

// An item's first tile needs a row max, and its last needs a row max and a mask. Starting with the last makes those
// one tile. Not for fp16: a model's first key often scores far above the rest, and would overflow P every time.
constexpr bool LAST_TILE_FIRST = LAZY_MAX && Q_IN_REGISTERS && Q_TYPE == BFLOAT16 && !INVARIANT;

// Items of few rows have a loop of their own. It rounds otherwise, so a row's bits would depend on its batch. It also
// leaves scraps in K's stages, so each byte that is multiplied must come anew with each tile.
constexpr bool FEW_ROWS_LOOP = V_LAGS_K && !INVARIANT && !MIXED_PRECISION && HEAD_SIZE % 16 == 0 && HEAD_SIZE >= 32;
constexpr int FEW_ROWS_STEPS = 2;  // it starts and ends sooner, but each tile takes longer

constexpr bool CAUSAL = !NOT_CAUSAL && RULE == NONE;
constexpr bool MAX_ALWAYS_MOVES = ALIBI;  // its bias rises from tile to tile

constexpr bool K_SCALE_PER_KEY = K_SCALE == TOKEN, V_SCALE_PER_KEY = V_SCALE == TOKEN;
constexpr bool POSITION_PER_KEY = ALIBI && RULE == TREE_MASK;
constexpr bool HAS_METADATA = K_SCALE_PER_KEY || V_SCALE_PER_KEY || POSITION_PER_KEY || KEY_INDICES;

// With FP8 wgmma, each consumer's columns of V are followed by this many columns of ones, so that P V also gives
// the row sum. A P that carries V's scales cannot give it.
constexpr int ONES = FP8_MMA && !V_SCALE_PER_KEY ? 8 : 0;

enum NamedBarrier { TURN = 1, VOTE = TURN + CONSUMERS, ALL_PRODUCERS = VOTE + CONSUMERS, ALL_CONSUMERS };
