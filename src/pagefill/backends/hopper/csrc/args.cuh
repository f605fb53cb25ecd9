// The kernel's one argument. launch.py packs it.
#pragma once
#include "plan.cuh"
#include "ptx.cuh"

// q or out. Strides are in bytes.
struct Tokens {
  char* data;
  i64 token, head;

  DEVICE i64 offset(const Row& row) const { return row.token * token + row.q_head * head; }
};

// K or V. Strides are in bytes.
struct Pool {
  const char* data;
  i64 page, row, head;
  struct { u32 page, box, head, unused; } mapped;  // the same strides along the tensor map's last axis
};

// A view of fp32 numbers with up to three axes, the last of which is the head. Strides are in elements.
struct Numbers {
  const float* data;
  i64 outer, inner, head;

  DEVICE const float* at(int i, int j, int h) const { return data + i * outer + j * inner + h * head; }
};

// All zero between launches.
struct Counters { int tickets[2], items_done, blocks_done; };

struct Args {
  TensorMap k_map, v_map;
  Tokens q, out;
  Pool k, v;
  const char* entries;
  u32 entry_bytes, entry_stride;  // in bytes; the low word of an int64 entry is read
  const Plan* plan;
  Counters* counters;
  float* partial_out;  // [slots, TILE_ROWS, VALUE_SIZE]
  float* partial_lse;  // [slots, TILE_ROWS]
  float* lse;          // null if not wanted
  const float* sink_logits;
  Numbers slopes, q_scale, k_scale, v_scale;
  int kv_heads, pages, left, right, sink_tokens;
  float score_factor;  // scale, with those of q and K that are numbers; over the cap, or else times log2(e)
  float cap_factor;    // the cap times log2(e)
  float value_factor;  // v_scale, if it is a number

  DEVICE int items() const { return plan->records * kv_heads; }
  DEVICE i64 partial_row(int part, int head, int row) const { return i64(part * kv_heads + head) * TILE_ROWS + row; }
  DEVICE float* lse_of(const Row& row) const { return lse + i64(row.token) * kv_heads * GROUP + row.q_head; }
};
