// Attention over a paged KV cache, for sm_90a: a persistent, warp-specialised kernel with one block on each SM.
// A producer warpgroup takes work items from the plan's queue and loads their tiles, and consumer warpgroups run
// a main loop over them. docs/hopper.md draws the pipeline.
#include "mainloop_16bit.cuh"
#include "mainloop_fp8.cuh"
#include "mainloop_wide.cuh"
#include "merge.cuh"
#include "prefetch.cuh"
#include "producer.cuh"

using Mainloop = Choose<FP8_LOOP, MainloopFp8, Choose<WIDE_LOOP, MainloopWide, Mainloop16Bit>>;

// Returns the number of items that the block has done.
DEVICE int consume(const Args& a, ConsumerId id) {
  Mainloop mainloop(a, id);
  TileIterator iter = mainloop.next_item();
  while (!iter.done()) {
    if (mainloop.has_rows()) {
      mainloop.run(iter);
    } else {
      mainloop.skip_item(iter);
      iter = mainloop.next_item();
    }
  }
  return mainloop.item_index;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ Args a) {
  if (BOX && threadIdx.x == 32) {
    prefetch_tensor_map(a.k_map);
    prefetch_tensor_map(a.v_map);
  }
  init_shared();
  if (const int ahead = uniform(threadIdx.x / 32) - 4; BOX && 0 <= ahead && ahead < a.prefetched_tiles) prefetch_tile(a, ahead);
  __syncwarp();
  wait_for_previous_kernel();
  allow_next_kernel();

  const int warpgroup = uniform(threadIdx.x / 128);
  if (warpgroup == 0) {
    shrink_registers<PRODUCER_REGISTERS>();
    produce(a);
    const bool counts = threadIdx.x == 0 && !has_merges(a);
    reset_if_last(counts, a, count_block(counts, a));
  } else if (WIDENS && warpgroup == WARPGROUPS - 1) {
    shrink_registers<WIDENS ? WIDENER_REGISTERS : 24>();
    widen_tiles();
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    const int items = consume(a, ConsumerId{warpgroup - 1});
    if (has_merges(a)) merge_splits(a, items);
  }
}
