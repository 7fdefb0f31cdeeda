"""Launches kernels through the fake CuPy: sound ones, and ones that a GPU would refuse."""

import cupy
import numpy as np
import pytest

SOURCE = """
struct Line { double slope; long long count; };
extern "C" __global__ void line(double* out, Line line, float offset) {
  long long i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < line.count) out[i] = line.slope * i + offset;
}
template <class T> __global__ void total(const T* x, T* out, int count) {
  extern __shared__ T warps[];
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  T sum = i < count ? x[i] : 0;
  for (int by = 16; by; by /= 2) sum += __shfl_down_sync(~0u, sum, by);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  sum = threadIdx.x < blockDim.x / 32 ? warps[threadIdx.x] : 0;
  for (int by = 16; by; by /= 2) sum += __shfl_xor_sync(~0u, sum, by);
  if (threadIdx.x == 7) atomicAdd(out, sum);
}
extern "C" __global__ void stuck() {
  if (threadIdx.x) __syncthreads(); else __syncwarp();
}
"""

pool = cupy.cuda.MemoryPool()
pool.set_limit(size=1 << 20)
with cupy.cuda.Stream(non_blocking=True), cupy.cuda.using_allocator(pool.malloc):
    module = cupy.RawModule(code=SOURCE, name_expressions=["total<double>"])
    x, out = cupy.empty(1000, float), cupy.zeros((), float)
    line = cupy.RawKernel(SOURCE, "line")
    arguments = (x, np.array((2, 1000), "f8,i8")[()], np.float32(1))
    line((8,), (128,), arguments)
    for threads in (64, 1024, 256):
        launch = (-(-1000 // threads),), (threads,), (x, out, np.int32(1000))
        module.get_function("total<double>")(*launch, shared_mem=256)
    assert float(out) == 3 * 1000**2

    for grid, block in [((1, 65536), (1,)), ((1,), (1025,)), ((1,), (64, 32))]:
        with pytest.raises(cupy.cuda.driver.CUDADriverError):
            line(grid, block, arguments)
    with pytest.raises(AssertionError, match="bytes"):
        line((8,), (128,), (*arguments[:2], 1.0))
    with pytest.raises(TypeError, match="size one"):
        line((8,), (128,), (np.ones(1000), *arguments[1:]))
    with pytest.raises(AssertionError, match="never come"):
        module.get_function("stuck")((1,), (32,), ())
    with pytest.raises(cupy.cuda.compiler.CompileException, match="missing"):
        cupy.RawKernel(SOURCE, "missing").compile()
