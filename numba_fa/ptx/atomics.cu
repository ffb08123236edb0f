// Updates of memory that many threads may make at once. atomics.py binds them.

#define INSTRUCTION extern "C" __device__

static __device__ size_t global(const void *p) { return __cvta_generic_to_global(p); }
static __device__ unsigned shared(const void *p) { return __cvta_generic_to_shared(p); }

INSTRUCTION int add_float32(float *target, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" :: "l"(global(target)), "f"(value) : "memory");
  return 0;
}

#if __CUDA_ARCH__ >= 600
INSTRUCTION int add_float64(double *target, double value) {
  asm volatile("red.global.add.f64 [%0], %1;" :: "l"(global(target)), "d"(value) : "memory");
  return 0;
}
#endif

#if __CUDA_ARCH__ >= 900
INSTRUCTION int add_chunk(float *target, const float *four) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :: "l"(global(target)), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3])
               : "memory");
  return 0;
}
#endif

INSTRUCTION int add_shared(int *target, int value) {
  int before;
  asm volatile("atom.shared.add.s32 %0, [%1], %2;"
               : "=r"(before) : "r"(shared(target)), "r"(value) : "memory");
  return before;
}

INSTRUCTION int raise_shared(int *target, int value) {
  asm volatile("red.shared.max.s32 [%0], %1;" :: "r"(shared(target)), "r"(value) : "memory");
  return 0;
}

INSTRUCTION int exchange_shared(int *target, int value) {
  int before;
  asm volatile("atom.shared.exch.b32 %0, [%1], %2;"
               : "=r"(before) : "r"(shared(target)), "r"(value) : "memory");
  return before;
}
