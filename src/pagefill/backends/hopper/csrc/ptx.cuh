// The instructions that CUDA C++ has no words for. Shared memory is addressed by u32.
#pragma once
#include "basics.cuh"

// ---- mbarriers ----

DEVICE void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
DEVICE void arrive_if(bool wanted, u32 barrier) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p mbarrier.arrive.shared::cta.b64 _, [%1];}"
               ::"r"(u32(wanted)), "r"(barrier) : "memory");
}
DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred p; SPIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra SPIN;}"
               ::"r"(barrier), "r"(parity) : "memory");
}
DEVICE void mbarrier_wait_both(u32 first, u32 first_parity, u32 second, u32 second_parity) {
  asm volatile("{.reg .pred p, q; SPIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
               " mbarrier.try_wait.parity.shared::cta.b64 q, [%2], %3; and.pred p, p, q; @!p bra SPIN;}"
               ::"r"(first), "r"(first_parity), "r"(second), "r"(second_parity) : "memory");
}
// A wait whose first try overlaps the computing of x, and which does not end before that has: see `force_evaluation`.
DEVICE void mbarrier_wait_after(u32 barrier, u32 parity, float x) {
  asm volatile("{.reg .pred p, never; mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
               " setp.lt.f32 never, %2, 0f00000000; @never st.shared.f32 [%0], %2; @p bra DONE;"
               " SPIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra SPIN; DONE:}"
               ::"r"(barrier), "r"(parity), "f"(x) : "memory");
}
// Each of these is one arrival for the whole warp, and all lanes call it.
// The phase then also waits for that many bytes of TMA loads.
DEVICE void arrive_expect_bytes(u32 barrier, int bytes) {
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;}"
               ::"r"(barrier), "r"(bytes) : "memory");
}
// After the warp's ordinary loads and stores.
DEVICE void arrive_warp(u32 barrier) {
  __syncwarp();
  arrive_if(lane() == 0, barrier);
}
// The phase then also waits for the warp's `cp_async`s to land.
DEVICE void arrive_after_cp_async(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
  arrive_warp(barrier);
}
// Orders ordinary stores and `cp_async`s before the tensor cores' reads. TMA loads need none.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Named barriers ----

DEVICE void barrier_sync(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
// For warps that come from different places in the code. PLACE keeps the compiler from making those one.
template <int PLACE>
DEVICE void block_barrier() { asm volatile("barrier.sync 0; // %0" ::"n"(PLACE) : "memory"); }
DEVICE void barrier_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
DEVICE bool any_of_warpgroup(int name, bool mine) {
  u32 any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; bar.red.or.pred p, %1, 128, p; selp.u32 %0, 1, 0, p;}"
               : "=r"(any) : "r"(name), "r"(u32(mine)) : "memory");
  return __any_sync(ALL_LANES, any);  // which ptxas knows to be uniform
}

template <int COUNT>
DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// ---- Programmatic dependent launch; see jit/driver.py ----

// Until this returns, the kernel before may be running, and whatever it reads or writes must be left alone.
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// ---- Global to shared memory: cp.async and TMA ----

// A piece of 8 or 16 bytes; or, unless `real`, zeros.
template <int PIECE>
DEVICE void cp_async(u32 to, const char* from, bool real) {
  if constexpr (PIECE == 16)
    asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}"
                 ::"r"(to), "l"(from), "r"(u32(real)) : "memory");
  else
    asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 8, p;}"
                 ::"r"(to), "l"(from), "r"(u32(real)) : "memory");
}
// The first `bytes` of a chunk, and zeros for the rest.
DEVICE void cp_async_prefix(u32 to, const char* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

struct alignas(64) TensorMap { char opaque[128]; };

// One TMA box of a rank-5 map, at `offset` along its last axis. All lanes call it alike, and one starts the copy.
DEVICE void tma_load_box(u32 to, const TensorMap& map, int offset, u32 barrier) {
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff;"
               " @p cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {0, 0, 0, 0, %2}], [%3];}" ::"r"(to), "l"(&map), "r"(offset), "r"(barrier) : "memory");
}
// The same for adjacent bytes.
DEVICE void tma_load_bytes(u32 to, const char* from, int bytes, u32 barrier) {
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff;"
               " @p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];}"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}
// Into L2 alone. Each lane that calls it names a box of its own.
DEVICE void tma_prefetch(const TensorMap& map, int offset) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global.tile [%0, {0, 0, 0, 0, %1}];" ::"l"(&map), "r"(offset));
}
DEVICE void prefetch_line(const char* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }
DEVICE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// ---- Shared memory and registers ----

template <class T> DEVICE T& in_shared(u32 address) { return *static_cast<T*>(__cvta_shared_to_generic(address)); }

DEVICE uint4 load_chunk(u32 from) {
  uint4 c;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(c.x), "=r"(c.y), "=r"(c.z), "=r"(c.w) : "r"(from) : "memory");
  return c;
}
DEVICE void store_chunk(u32 to, uint4 c) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(c.x), "r"(c.y), "r"(c.z), "r"(c.w) : "memory");
}

// Four 8x8 matrices of 16-bit elements. Lane l names row l % 8 of matrix l / 8.
DEVICE uint4 load_matrices(u32 row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(row) : "memory");
  return m;
}
DEVICE uint4 load_matrices_transposed(u32 row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(row) : "memory");
  return m;
}
DEVICE void store_matrices(u32 row, uint4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(row), "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w) : "memory");
}

// ---- Global memory ----
// Predicated, not branched: one divergent branch in the consumers' item loop moves every matrix descriptor out of
// uniform registers.

DEVICE void store_if(bool wanted, void* to, u32 word) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b32 [%1], %2;}"
               ::"r"(u32(wanted)), "l"(to), "r"(word) : "memory");
}
DEVICE void store_if(bool wanted, void* to, u32 low, u32 high) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3};}"
               ::"r"(u32(wanted)), "l"(to), "r"(low), "r"(high) : "memory");
}
// For words that are read once, soon, by `load_last_time`. L2 evicts them last.
DEVICE void store_to_keep_if(bool wanted, void* to, u32 low, u32 high) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.L2::cache_hint.v2.b32 [%1], {%2, %3}, %4;}"
               ::"r"(u32(wanted)), "l"(to), "r"(low), "r"(high), "l"(policy) : "memory");
}
DEVICE float4 load_last_time(const float* from) { return __ldcs(reinterpret_cast<const float4*>(from)); }
DEVICE u32 load_if(bool wanted, const u32* from, u32 otherwise) {
  asm("{.reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.nc.b32 %0, [%2];}"
      : "+r"(otherwise) : "r"(u32(wanted)), "l"(from));
  return otherwise;
}
DEVICE float load_if(bool wanted, const float* from, float otherwise) {
  return __uint_as_float(load_if(wanted, reinterpret_cast<const u32*>(from), __float_as_uint(otherwise)));
}
// It stays after any wait before it, which a read-only load need not.
DEVICE u32 load_in_order(const u32* from) {
  u32 word;
  asm volatile("ld.global.b32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
  return word;
}
// Adds 1 atomically, and returns the count before. ptxas would make an `add` a warp's, and wait for it at once.
DEVICE int atomic_increment_if(bool wanted, int* counter) {
  int before = 0;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p atom.relaxed.gpu.global.inc.u32 %0, [%2], 0x7fffffff;}"
               : "+r"(before) : "r"(u32(wanted)), "l"(counter) : "memory");
  return before;
}
DEVICE int add_acquire_release(int* counter, int count) {
  int before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(count) : "memory");
  return before;
}
DEVICE int load_acquire(const int* from) {
  int value;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

// ---- mma ----

// D += A B for one warp: 16 rows by 8 columns, over a depth of 16.
template <Type TYPE>
DEVICE void mma(float* d, uint4 a, u32 b_low, u32 b_high) {
#define MMA(type)                                                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32"                                       \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                  \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                    \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high))
  if constexpr (TYPE == BFLOAT16) MMA("bf16");
  else MMA("f16");
#undef MMA
}

// ---- wgmma. The multiplications themselves are in the generated wgmma.cuh. ----

// Keeps the compiler from moving uses of an accumulator across the asynchronous instructions around it.
template <int N>
DEVICE void fence_operand(float (&d)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(d[i])::"memory");
}
template <int N>
DEVICE void fence_operand(u32 (&a)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(a[i])::"memory");
}
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Waits until at most PENDING commits are still running. `d` is the accumulator that is then ready.
template <int PENDING, class T, int N>
DEVICE void wgmma_wait(T (&d)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  fence_operand(d);
}

// ---- Arithmetic ----

// Makes ptxas finish computing x, which is never negative, before any wait that follows. Left alone, it waits first.
DEVICE void force_evaluation(float x) {
  asm volatile("{.reg .pred p; setp.lt.f32 p, %0, 0f00000000; @p st.shared.f32 [%1], %0;}" ::"f"(x), "r"(0) : "memory");
}

DEVICE float exp2_fast(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float log2_fast(float x) { asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float tanh_fast(float x) { asm("tanh.approx.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

template <Type TYPE>
DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (TYPE == BFLOAT16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
template <Type TYPE>
DEVICE float2 unpack_pair(u32 pair) {
  if constexpr (TYPE == BFLOAT16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  float2 wide;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
      : "=f"(wide.x), "=f"(wide.y) : "r"(pair));
  return wide;
}
DEVICE u32 pack_e4m3(float a, float b, float c, float d) {
  u32 four;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      " mov.b32 %0, {low, high};}" : "=r"(four) : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}
// Four numbers from 0 to 255, each given times 2^-24, rounded to bytes: they are fp16 subnormals. A negative one
// gives 0, and the first NaN 255. A multiply-add joins them, since the unit that permutes bytes is the busiest.
DEVICE u32 pack_bytes(float a, float b, float c, float d) {
  u32 four;
  asm("{.reg .b32 even, odd; cvt.rn.relu.f16x2.f32 even, %3, %1; cvt.rn.relu.f16x2.f32 odd, %4, %2;"
      " mad.lo.u32 %0, odd, 256, even;}" : "=r"(four) : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}
DEVICE u32 halves_to_bfloats(u32 halves, float scale = 1) {
  const float2 wide = unpack_pair<FLOAT16>(halves);
  return pack<BFLOAT16>(wide.x * scale, wide.y * scale);
}
// Four FP8 values as four 16-bit ones. It is exact, and NaN stays NaN.
template <Type FROM, Type TO>
DEVICE uint2 widen_four(u32 four) {
  uint2 wide;
  if constexpr (FROM == FLOAT8_E4M3FN)
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, h;}"
        : "=r"(wide.x), "=r"(wide.y) : "r"(four));
  else
    wide = {__byte_perm(four, 0, 0x1404), __byte_perm(four, 0, 0x3424)};  // e5m2 is the top of an fp16
  return TO == FLOAT16 ? wide : uint2{halves_to_bfloats(wide.x), halves_to_bfloats(wide.y)};
}
// Four e4m3 values times `scale`, rounded once to bf16.
DEVICE uint2 dequantise_four(u32 four, float scale) {
  const uint2 halves = widen_four<FLOAT8_E4M3FN, FLOAT16>(four);
  return {halves_to_bfloats(halves.x, scale), halves_to_bfloats(halves.y, scale)};
}
