// Runs CUDA kernels on the CPU: one block at a time, and each of its threads as a coroutine.
// Threads take their turns last to first, so that a missing barrier shows. Warps are not modelled.
#include <math.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __shared__ static
#define __align__(bytes)

static struct { unsigned x, y; } threadIdx, blockIdx;
static ucontext_t scheduler, threads[1024];
static char stacks[1024][1 << 16];
static bool finished[1024];
static void (*kernel)(long long*);
static long long* words;

template <class T> static void atomicAdd(T* cell, T value) { *cell += value; }
static float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
static double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
static void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }

static void run_thread() {
  kernel(words);
  finished[threadIdx.x] = true;
}

static void run_block_with_barriers(int size) {
  for (int t = 0; t < size; t++) {
    getcontext(&threads[t]);
    threads[t].uc_stack = {stacks[t], 0, sizeof stacks[t]};
    threads[t].uc_link = &scheduler;
    makecontext(&threads[t], run_thread, 0);
    finished[t] = false;
  }
  while (!finished[0]) {
    for (threadIdx.x = size; threadIdx.x--;) swapcontext(&scheduler, &threads[threadIdx.x]);
    for (int t = 1; t < size; t++)
      if (finished[t] != finished[0]) __builtin_trap();  // a barrier that not all threads reach
  }
}

extern "C" void launch(void (*f)(long long*), long long* w, int x, int y, int size, int barriers) {
  kernel = f, words = w;
  for (blockIdx.y = y; blockIdx.y--;)
    for (blockIdx.x = x; blockIdx.x--;)
      if (barriers) run_block_with_barriers(size);
      else for (threadIdx.x = size; threadIdx.x--;) kernel(words);
}
