// Enough of CUDA C++ for g++ to run a kernel. It includes no system header: NVRTC has none, and
// they would take most of the time to compile.
#pragma once

#define __global__ inline
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __shared__ static

typedef unsigned long size_t;
typedef long ptrdiff_t;
struct dim3 { unsigned x, y, z; };
static dim3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

extern "C" void* memcpy(void*, const void*, size_t);
extern "C" void* memset(void*, int, size_t);

#include "host_maths.h"
#include "host_threads.h"

namespace host {

template <class T> T read(const char* bytes) {
  T value;
  __builtin_memcpy(&value, bytes, sizeof value);
  return value;
}

template <class... P> int parameters(void (*)(P...), int* sizes) {
  ((*sizes++ = sizeof(P)), ...);
  return sizeof...(P);
}

template <int... I> struct Indices {};

template <auto kernel, class... P, int... I> void call(void (*)(P...), Indices<I...>) {
  kernel(read<P>(arguments[I])...);
}

template <auto kernel, class... P> void call(void (*typed)(P...)) {
  call<kernel>(typed, Indices<__integer_pack(int(sizeof...(P)))...>{});
}

template <auto kernel> void thread() { call<kernel>(kernel); }

// Blocks go from last to first, since a kernel may count on no order, and that is the unlikely one.
static int launch(void (*body)(), dim3 grid, dim3 block) {
  gridDim = grid, blockDim = block;
  for (blockIdx.z = grid.z; blockIdx.z--;)
    for (blockIdx.y = grid.y; blockIdx.y--;)
      for (blockIdx.x = grid.x; blockIdx.x--;)
        if (!run_block(body)) return 1;
  return 0;
}

}  // namespace host

#define HOST_EXPORT(...)                                                        \
  extern "C" int host_parameters(int* sizes) {                                  \
    return host::parameters(&__VA_ARGS__, sizes);                               \
  }                                                                             \
  extern "C" int host_launch(dim3* grid, dim3* block, const char** arguments) { \
    host::arguments = arguments;                                                \
    return host::launch(host::thread<&__VA_ARGS__>, *grid, *block);             \
  }
