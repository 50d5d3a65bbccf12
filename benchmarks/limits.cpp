// Loops that reach the CPU's peak arithmetic and its memory bandwidth, for kernels.py.
// Each runs on all of OpenMP's threads, and returns how many operations or bytes it got through.
#include <cstdint>

#ifdef __AVX512BW__
constexpr int VECTOR_BYTES = 64;
#else
constexpr int VECTOR_BYTES = 32;
#endif
using Vec = int32_t __attribute__((vector_size(VECTOR_BYTES)));

// The arithmetic is volatile assembly, which the compiler may neither remove nor merge.
inline void add_float32_products(Vec& sums, Vec factors) {
  asm volatile("vfmadd231ps %1, %1, %0" : "+x"(sums) : "x"(factors));
}

#if defined(__AVX512VNNI__)
constexpr char INT16_INSTRUCTIONS[] = "vpdpwssd";
inline void add_int16_products(Vec& sums, Vec factors) {
  asm volatile("vpdpwssd %1, %1, %0" : "+x"(sums) : "x"(factors));
}
#elif defined(__AVXVNNI__)
constexpr char INT16_INSTRUCTIONS[] = "vpdpwssd";
inline void add_int16_products(Vec& sums, Vec factors) {
  asm volatile("%{vex%} vpdpwssd %1, %1, %0" : "+x"(sums) : "x"(factors));
}
#else
constexpr char INT16_INSTRUCTIONS[] = "vpmaddwd and vpaddd";
inline void add_int16_products(Vec& sums, Vec factors) {
  Vec products;
  asm volatile("vpmaddwd %2, %2, %1\n\tvpaddd %1, %0, %0"
               : "+x"(sums), "=&x"(products)
               : "x"(factors));
}
#endif

// Enough independent sums to hide an instruction's latency, and few enough for 16 registers.
constexpr int SUMS = 12;
constexpr int64_t STEPS = 2'000'000;

template <void add_products(Vec&, Vec), typename Factor>
int64_t multiply_in_registers() {
  int64_t operations = 0;
#pragma omp parallel reduction(+ : operations)
  {
    const Vec factors = Vec{} + 0x3f9d70a4;  // 1.23 as a float32, so no sum is subnormal.
    Vec sums[SUMS] = {};
    for (int64_t step = 0; step < STEPS; step++) {
#pragma GCC unroll SUMS
      for (int sum = 0; sum < SUMS; sum++) add_products(sums[sum], factors);
    }
    operations += 2 * STEPS * SUMS * (VECTOR_BYTES / sizeof(Factor));
  }
  return operations;
}

extern "C" {

int vector_bits() { return 8 * VECTOR_BYTES; }
const char* int16_instructions() { return INT16_INSTRUCTIONS; }

int64_t multiply_float32() { return multiply_in_registers<add_float32_products, float>(); }
int64_t multiply_int16() { return multiply_in_registers<add_int16_products, int16_t>(); }

// Each thread reads at `streams` places at once, which keeps more of the prefetchers busy.
int64_t read_memory(const volatile Vec* buffer, int64_t bytes, int64_t streams) {
  const int64_t length = bytes / VECTOR_BYTES / streams;
#pragma omp parallel for schedule(static)
  for (int64_t index = 0; index < length; index++) {
    for (int64_t stream = 0; stream < streams; stream++) {
      [[maybe_unused]] const Vec loaded = buffer[stream * length + index];
    }
  }
  return length * streams * VECTOR_BYTES;
}
}
