// Runs a block's threads one at a time. If they wait for each other, each has a stack of its own.
#pragma once

namespace host {

static const char** arguments;
alignas(16) static char dynamic_shared[48 << 10];
static unsigned me;

static unsigned block_size() { return blockDim.x * blockDim.y * blockDim.z; }

static void become(unsigned thread) {
  me = thread;
  threadIdx = {me % blockDim.x, me / blockDim.x % blockDim.y, me / blockDim.x / blockDim.y};
}

#if !HOST_FIBERS

static bool run_block(void (*body)()) {
  for (threadIdx.z = blockDim.z; threadIdx.z--;)
    for (threadIdx.y = blockDim.y; threadIdx.y--;)
      for (threadIdx.x = blockDim.x; threadIdx.x--;) body();
  return true;
}

}  // namespace host

#else

namespace system {
#include <ucontext.h>
}

enum State : char { READY, IN_WARP, IN_BLOCK, DONE };
static State states[1024];
static unsigned masks[1024];
static unsigned long long offered[1024];

// A context only starts each thread. After that they jump, which makes no system call.
static void *scheduler[5], *resume[1024][5];
static bool started[1024];
alignas(64) static char stacks[1024][(32 << 10) + 64];
static void (*task)();

[[gnu::noipa]] static void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] static void wait(State state) {
  states[me] = state;
  if (!__builtin_setjmp(resume[me])) jump(scheduler);
}

static void live() {
  for (;; wait(DONE)) task();
}

[[gnu::noipa]] static void step() {
  if (__builtin_setjmp(scheduler)) return;
  if (started[me]) jump(resume[me]);
  started[me] = true;
  static system::ucontext_t context;
  system::getcontext(&context);
  context.uc_stack.ss_sp = stacks[me];
  context.uc_stack.ss_size = sizeof stacks[me];
  system::makecontext(&context, live, 0);
  system::setcontext(&context);
}

// Wakes the lanes of a warp whose partners have all come, or have ended.
static bool wake_warp(unsigned first, unsigned end) {
  unsigned waiting = 0, elsewhere = 0;
  for (unsigned t = first; t < end; t++) {
    waiting |= unsigned(states[t] == IN_WARP) << t % 32;
    elsewhere |= unsigned(states[t] == IN_BLOCK) << t % 32;
  }
  bool woke = false;
  for (unsigned t = first; waiting && t < end; t++)
    if (states[t] == IN_WARP && !(masks[t] & elsewhere)) states[t] = READY, woke = true;
  return woke;
}

static bool run_block(void (*body)()) {
  const unsigned size = block_size();
  task = body;
  memset(states, READY, size);
  for (bool again = true; again;) {
    for (unsigned warp = (size + 31) / 32; warp--;) {
      const unsigned first = 32 * warp, end = min(first + 32, size);
      do {
        for (unsigned t = end; t-- > first;)
          if (states[t] == READY) become(t), step();
      } while (wake_warp(first, end));
    }
    again = false;
    for (unsigned t = 0; t < size; t++) {
      if (states[t] == IN_WARP) return memset(started, 0, sizeof started), false;
      if (states[t] == IN_BLOCK) states[t] = READY, again = true;
    }
  }
  return true;
}

static void meet(unsigned mask) { masks[me] = mask, wait(IN_WARP); }

static bool takes_part(unsigned mask, unsigned lane) {
  const unsigned thread = me / 32 * 32 + lane;
  return mask >> lane & 1 && thread < block_size() && states[thread] != DONE;
}

// What a lane that takes no part would give is undefined, so it is garbage here.
template <class T> T shuffle(unsigned mask, T value, unsigned lane) {
  static_assert(sizeof value <= 8 && !__is_class(T));
  __builtin_memcpy(&offered[me], &value, sizeof value);
  meet(mask);
  unsigned long long bits = takes_part(mask, lane) ? offered[me / 32 * 32 + lane] : ~0ull / 255 * 127;
  __builtin_memcpy(&value, &bits, sizeof value);
  meet(mask);
  return value;
}

}  // namespace host

static void __syncthreads() { host::wait(host::IN_BLOCK); }
static void __syncwarp(unsigned mask = ~0u) { host::meet(mask); }

template <class T> auto __shfl_sync(unsigned mask, T value, int from, int width = 32) {
  return host::shuffle(mask, +value, host::me % 32 / width * width + (from & (width - 1)));
}
template <class T> auto __shfl_down_sync(unsigned mask, T value, unsigned by, int width = 32) {
  const unsigned lane = host::me % 32;
  return host::shuffle(mask, +value, lane % width + by < width ? lane + by : lane);
}
template <class T> auto __shfl_up_sync(unsigned mask, T value, unsigned by, int width = 32) {
  const unsigned lane = host::me % 32;
  return host::shuffle(mask, +value, lane % width >= by ? lane - by : lane);
}
template <class T> auto __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  const unsigned lane = host::me % 32, other = lane ^ bits;
  return host::shuffle(mask, +value, other / width <= lane / width ? other : lane);
}
static unsigned __ballot_sync(unsigned mask, int vote) {
  host::offered[host::me] = vote != 0;
  host::meet(mask);
  unsigned votes = 0;
  for (unsigned lane = 0; lane < 32; lane++)
    if (host::takes_part(mask, lane)) votes |= host::offered[host::me / 32 * 32 + lane] << lane;
  host::meet(mask);
  return votes;
}
static int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
static int __all_sync(unsigned mask, int vote) { return !__ballot_sync(mask, !vote); }

#endif

static void __threadfence() {}
static void __threadfence_block() {}
template <class T> T __ldg(const T* at) { return *at; }

#define HOST_ATOMIC(name, result)                         \
  template <class T, class U> T name(T* at, U operand) { \
    const T old = *at, value = operand;                   \
    *at = result;                                         \
    return old;                                           \
  }
HOST_ATOMIC(atomicAdd, old + value)
HOST_ATOMIC(atomicSub, old - value)
HOST_ATOMIC(atomicExch, value)
HOST_ATOMIC(atomicMin, old < value ? old : value)
HOST_ATOMIC(atomicMax, old > value ? old : value)
HOST_ATOMIC(atomicAnd, old & value)
HOST_ATOMIC(atomicOr, old | value)
HOST_ATOMIC(atomicXor, old ^ value)
HOST_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
template <class T, class U, class V> T atomicCAS(T* at, U expected, V value) {
  const T old = *at;
  if (old == T(expected)) *at = value;
  return old;
}
