// What generated kernels call besides the compiler's own functions. It includes no header, so that NVRTC,
// HIP and a host compiler all take it.

template <class T, class V> __device__ T cast_like(T*, V value) { return (T)value; }

#ifndef COUNT_PROBE
#define COUNT_PROBE
#endif
template <class T> __device__ T probe_index(T* index, long long i) { COUNT_PROBE; return index[i]; }

// Two's complement makes an unsigned addition or exchange right for signed values too.
template <class T> struct Atomic { typedef T type; };
template <> struct Atomic<long long> { typedef unsigned long long type; };

template <class T, class V> __device__ T atomic_add(T* array, long long i, V value) {
  typedef typename Atomic<T>::type A;
  return (T)atomicAdd((A*)array + i, (A)(T)value);
}
template <class T, class E, class V> __device__ T atomic_cas(T* array, long long i, E expected, V value) {
  typedef typename Atomic<T>::type A;
  return (T)atomicCAS((A*)array + i, (A)(T)expected, (A)(T)value);
}
template <class T, class V> __device__ T atomic_min(T* array, long long i, V value) {
  return atomicMin(array + i, (T)value);
}
template <class T, class V> __device__ T atomic_max(T* array, long long i, V value) {
  return atomicMax(array + i, (T)value);
}

// Doubles have no such instructions. They use a compare-and-swap loop on their bits.
union Bits { double value; unsigned long long bits; };
__device__ double update_extreme(double* address, double value, bool is_maximum) {
  Bits seen = {*address}, desired = {value};
  while (is_maximum ? seen.value < value : value < seen.value) {
    unsigned long long old = atomicCAS((unsigned long long*)address, seen.bits, desired.bits);
    if (old == seen.bits) break;
    seen.bits = old;
  }
  return seen.value;
}
template <class V> __device__ double atomic_min(double* array, long long i, V value) {
  return update_extreme(array + i, value, false);
}
template <class V> __device__ double atomic_max(double* array, long long i, V value) {
  return update_extreme(array + i, value, true);
}

// Python's `//`, under the name that the transpiler uses.
template <class T> __device__ T _floor_divide(T a, T b) {
  T quotient = a / b;
  return quotient - ((a < 0) != (b < 0) && quotient * b != a);
}

// The tuples that a device function returns.
namespace STD {
template <class... T> struct tuple {};
template <class Head, class... Tail> struct tuple<Head, Tail...> { Head head; tuple<Tail...> tail; };
template <class A, class B> using pair = tuple<A, B>;
__device__ tuple<> make_tuple() { return {}; }
template <class Head, class... Tail> __device__ tuple<Head, Tail...> make_tuple(Head head, Tail... tail) {
  return {head, make_tuple(tail...)};
}
template <class A, class B> __device__ pair<A, B> make_pair(A a, B b) { return make_tuple(a, b); }
template <int index, class Tuple> __device__ auto get(const Tuple& items) {
  if constexpr (index == 0) return items.head; else return get<index - 1>(items.tail);
}
}
