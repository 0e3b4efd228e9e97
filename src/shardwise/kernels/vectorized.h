#pragma once

// `vectorized(loop)` compiles a plain loop once for each instruction set and runs the widest that
// this CPU has. The library is built without fused multiply-add contraction, so all give the same
// bits. NEON is part of AArch64's baseline and needs no choice. `with_lanes(loop)` does the same
// for a loop that shuffles, and so must know how many floats a vector has.

#include <cstdlib>
#include <string_view>

#ifdef __aarch64__
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace shardwise::kernels {

#ifdef __x86_64__

inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

// The variable that holds torch's loops to AVX2 holds ours too.
inline bool has_avx512() {
  static const bool kIsUsable = [] {
    const char* limit = std::getenv("ATEN_CPU_CAPABILITY");
    return (limit == nullptr || std::string_view(limit) != "avx2") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl");
  }();
  return kIsUsable;
}

inline const char* vector_instructions() {
  if (has_avx512()) return "AVX-512";
  return has_avx2() ? "AVX2" : "SSE2";
}

// Whether the CPU has instructions for bf16 products, which others must emulate.
inline bool multiplies_bf16() { return has_avx512() && __builtin_cpu_supports("avx512bf16"); }
inline bool multiplies_int8() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

inline bool is_amd() { return __builtin_cpu_is("amd"); }

template <class Loop>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma"), gnu::flatten]] auto with_avx512(
    Loop loop) {
  return loop();
}

template <class Loop>
[[gnu::target("avx2,fma"), gnu::flatten]] auto with_avx2(Loop loop) {
  return loop();
}

template <class Loop>
auto vectorized(Loop loop) {
  if (has_avx512()) return with_avx512(loop);
  if (has_avx2()) return with_avx2(loop);
  return loop();
}

template <class Loop>
auto with_lanes(Loop loop) {
  if (has_avx512()) return with_avx512([=] { return loop.template operator()<16>(); });
  if (has_avx2()) return with_avx2([=] { return loop.template operator()<8>(); });
  return loop.template operator()<4>();
}

#else

inline const char* vector_instructions() {
#ifdef __aarch64__
  return "NEON";
#else
  return "the compiler's default";
#endif
}

inline bool multiplies_bf16() {
#ifdef __aarch64__
  return (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
#else
  return false;
#endif
}

inline bool multiplies_int8() { return false; }

inline bool has_avx512() { return false; }
inline bool is_amd() { return false; }

template <class Loop>
auto vectorized(Loop loop) {
  return loop();
}

template <class Loop>
auto with_lanes(Loop loop) {
  return loop.template operator()<4>();
}

#endif

}  // namespace shardwise::kernels
