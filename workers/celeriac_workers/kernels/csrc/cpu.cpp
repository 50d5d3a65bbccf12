// What the loader asks of a library before it uses any kernel.
#include "simd.h"

// Compiled for any x86-64, since it also runs on the CPUs for which it says no.
EXPORT __attribute__((target("arch=x86-64"))) bool is_supported() {
  bool supported = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef __AVX512F__
  supported = supported && __builtin_cpu_supports("avx512f") &&
              __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
#endif
#ifdef __AVX512VNNI__
  supported = supported && __builtin_cpu_supports("avx512vnni");
#endif
  return supported;
}

EXPORT Size lanes() { return LANES; }
