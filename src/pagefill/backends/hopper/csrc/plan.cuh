// The plan. planner/plan_format.py declares and explains its structs, which come in the generated structs.cuh.
#pragma once
#include "config.cuh"
#include "structs.cuh"

struct Plan {
  const int* words;
  const Header& header;  // the block's copy, in shared memory

  template <class T> DEVICE const T* at(int word) const { return reinterpret_cast<const T*>(words + word); }
  DEVICE const Record& record(int index) const { return at<Record>(sizeof(Header) / 4)[index]; }
  DEVICE const Merge& merge(int index) const { return at<Merge>(header.merges_at)[index]; }
  DEVICE const u32* listed_token(u32 place) const { return at<u32>(header.listed_at + place * (sizeof(Listed) / 4)); }
  DEVICE const u32* sources() const { return at<u32>(header.sources_at); }
  DEVICE const RowMask& row_mask(int token) const { return at<RowMask>(header.row_masks_at)[token]; }
  DEVICE const u32* faults(int request) const { return at<u32>(header.faults_at) + request * header.shares; }
  DEVICE const u32* bits() const { return at<u32>(header.bits_at); }
};

// A record for one KV head. One with no steps ends a block's work.
struct Item : Record {
  int head;

  DEVICE int prefix() const { return kv_len - q_len; }
  // Of one new token, or of a group that has mostly such requests.
  DEVICE bool is_decode() const { return q_len < 2 * max(members, 1); }
  DEVICE int real_rows() const { return q_len * GROUP - first_row; }  // may exceed the tile
};

// A packed row: the heads of a group, then the tokens. Rows past the request's end stand in for its last token.
struct Row {
  bool real;
  int index, token, q_head;  // `index` counts the request's tokens, `token` those of q, or a group's Listed ones

  template <class Tile>
  DEVICE Row(const Tile& tile, int kv_head, u32 row_in_tile) {
    const u32 row = tile.first_row + row_in_tile;
    real = row / GROUP < tile.q_len;
    index = min(int(row / GROUP), tile.q_len - 1);
    token = tile.q_start + index;
    q_head = kv_head * GROUP + row % GROUP;
  }
};
