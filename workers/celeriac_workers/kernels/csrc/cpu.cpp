// What the loader asks of a library before it uses any kernel.
#include <sys/syscall.h>
#include <unistd.h>

#include "quantize.h"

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
#ifdef __AMX_INT8__
  // Linux gives a process the matrix registers only on request.
  constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
  supported = supported && syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#endif
  return supported;
}

EXPORT Size lanes() { return LANES; }

EXPORT bool splits_bytes() { return SPLITS_BYTES; }
