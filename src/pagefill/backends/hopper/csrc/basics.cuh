// Types and small helpers. Nothing here or elsewhere needs a header from the CUDA toolkit.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define WORD_OF(Struct, field) (__INTADDR__(&((Struct*)0)->field) / 4)

enum Type { BFLOAT16, FLOAT16, FLOAT32, FLOAT8_E4M3FN, FLOAT8_E5M2, INT8 };
enum TableForm { BLOCK_TABLE, PAGE_LIST, TOKEN_TABLE, VARLEN };
enum Rule { NONE, MASK, TREE_MASK, KEY_RANGES };
enum ScaleKind { NUMBER, HEAD, TOKEN };

constexpr int bytes_of(Type type) { return type == FLOAT32 ? 4 : type == BFLOAT16 || type == FLOAT16 ? 2 : 1; }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int min_of(int a, int b) { return a < b ? a : b; }
constexpr int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

template <bool CONDITION, class Yes, class No> struct Choice { using Result = Yes; };
template <class Yes, class No> struct Choice<false, Yes, No> { using Result = No; };
template <bool CONDITION, class Yes, class No> using Choose = typename Choice<CONDITION, Yes, No>::Result;

template <class T, int LENGTH> using Array = T[LENGTH];

constexpr float LOG2E = 1.4426950408889634f, LN2 = 0.6931471805599453f;
DEVICE float minus_infinity() { return __int_as_float(0xff800000); }
DEVICE float not_a_number() { return __int_as_float(0x7fffffff); }

constexpr u32 ALL_LANES = ~0u;

// Hides x from the optimiser, which would work out all that follows from it ahead of the loops, and spill.
DEVICE u32 opaque(u32 x) { asm volatile("" : "+r"(x)); return x; }
DEVICE u32 thread() { return opaque(threadIdx.x) % 128; }  // within its warpgroup
// These hide from ptxas too, at the price of a shuffle. x is the same in every lane.
DEVICE u32 fresh(u32 x) { return __shfl_xor_sync(ALL_LANES, x, 1); }
DEVICE u32 fresh_thread() { return fresh(thread() ^ 1); }
DEVICE u32 warp() { return thread() / 32; }
DEVICE u32 lane() { return thread() % 32; }

// Tells ptxas that the warp agrees on x, so that what follows from it can live in uniform registers.
template <class T> DEVICE T uniform(T x) { return __shfl_sync(ALL_LANES, x, 0); }
