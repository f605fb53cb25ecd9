// Attention over a paged KV cache, for sm_90a. One persistent block runs on each SM: a producer warpgroup
// takes items from the plan's queue and loads their tiles, and consumer warpgroups attend to them.
#include "folded.cuh"
#include "merge.cuh"
#include "overlapped.cuh"
#include "producer.cuh"
#include "relayed.cuh"

// Returns the number of items that the block has done.
DEVICE int consume(const Args& a, Seat seat) {
  Choose<FOLDS, Folded, Choose<RELAYS, Relayed, Overlapped>> consumer(a, seat);
  Walk walk = consumer.receive();
  while (!walk.done()) {
    if (consumer.has_rows()) consumer.attend(walk);
    else consumer.sit_out(walk), walk = consumer.receive();
  }
  return consumer.n;
}

// The last block to leave makes the counters ready for the next launch.
DEVICE void leave(Counters& counters) {
  if (atomicAdd(&counters.blocks_done, 1) == gridDim.x - 1) counters = {};
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ Args a) {
  if (BOX && threadIdx.x == 32) prefetch_map(a.k_map), prefetch_map(a.v_map);
  init_shared();
  await_last_kernel(), admit_next_kernel();
  const int role = uniform(threadIdx.x / 128);
  if (role == 0) {
    shrink_registers<PRODUCER_REGISTERS>();
    produce(a);
  } else if (WIDENS && role == WARPGROUPS - 1) {
    shrink_registers<WIDENS ? WIDENER_REGISTERS : 24>();
    widen_tiles();
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    const int items = consume(a, Seat{role - 1});
    if constexpr (!INVARIANT) merge_parts(a, items);
    if (threadIdx.x == 128) leave(*a.counters);
  }
}
