// Lets a host compiler build generated GPU source, and runs its grid on real threads with real atomics.
#include <pthread.h>

// Parsing <math.h> would take longer than compiling the kernel.
#define NAN __builtin_nanf("")
#define INFINITY __builtin_inff()
#define isnan __builtin_isnan
#define fabs __builtin_fabs
#define fabsf __builtin_fabsf
static inline float sqrt(float value) { return __builtin_sqrtf(value); }
static inline double sqrt(double value) { return __builtin_sqrt(value); }
static inline float floor(float value) { return __builtin_floorf(value); }
static inline double floor(double value) { return __builtin_floor(value); }
template <class T> T abs(T value) { return value < 0 ? -value : value; }

#define __device__ static inline
#define __global__

// benchmarks/gpu_budget.py reads this count of neighbour probes.
extern "C" { long long probe_count; }
static thread_local long long thread_probe_count;
#define COUNT_PROBE thread_probe_count++

struct Index { unsigned x; };
static thread_local Index blockIdx, threadIdx, blockDim, gridDim;

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }

template <class T, class Change> T update(T* address, Change change) {
  T old, desired;
  __atomic_load(address, &old, __ATOMIC_RELAXED);
  do desired = change(old);
  while (!__atomic_compare_exchange(address, &old, &desired, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  return old;
}
template <class T> T atomicAdd(T* p, T v) { return update(p, [=](T old) { return old + v; }); }
template <class T> T atomicMin(T* p, T v) { return update(p, [=](T old) { return min(old, v); }); }
template <class T> T atomicMax(T* p, T v) { return update(p, [=](T old) { return max(old, v); }); }
template <class T> T atomicCAS(T* p, T e, T v) { return update(p, [=](T old) { return old == e ? v : old; }); }

template <int... indices> struct Indices {};
template <class... P, int... indices> void call(void (*entry)(P...), void** parameters, Indices<indices...>) {
  entry(*(P*)parameters[indices]...);
}
template <class... P> void call(void (*entry)(P...), void** parameters) {
  call(entry, parameters, Indices<__integer_pack((int)sizeof...(P))...>());
}

static void run_entry(void** parameters);
struct Grid { unsigned blocks, threads; void** parameters; unsigned long long next; };

// Takes GPU threads in a scrambled order (the multiplier is prime), so that nothing can depend on the order.
static void* run_threads(void* shared) {
  Grid* grid = (Grid*)shared;
  unsigned long long all = (unsigned long long)grid->blocks * grid->threads, ticket;
  gridDim.x = grid->blocks, blockDim.x = grid->threads;
  while ((ticket = __atomic_fetch_add(&grid->next, 1, __ATOMIC_RELAXED)) < all) {
    unsigned long long thread = (ticket + 1) * 2654435761ull % all;
    blockIdx.x = thread / grid->threads, threadIdx.x = thread % grid->threads;
    run_entry(grid->parameters);
  }
  __atomic_fetch_add(&probe_count, thread_probe_count, __ATOMIC_RELAXED);
  thread_probe_count = 0;
  return nullptr;
}

extern "C" void launch(unsigned blocks, unsigned threads, void** parameters) {
  Grid grid = {blocks, threads, parameters, 0};
  pthread_t others[3];
  int count = blocks > 1 ? 3 : 0;
  for (int k = 0; k < count; k++) pthread_create(&others[k], nullptr, run_threads, &grid);
  run_threads(&grid);
  for (int k = 0; k < count; k++) pthread_join(others[k], nullptr);
}
