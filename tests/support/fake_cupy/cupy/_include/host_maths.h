// CUDA's maths functions and intrinsics, from the host's C library.
#pragma once

#define HOST_1(name)                                 \
  extern "C" double name(double);                    \
  extern "C" float name##f(float);                   \
  inline float name(float x) { return name##f(x); }
#define HOST_2(name)                                 \
  extern "C" double name(double, double);            \
  extern "C" float name##f(float, float);            \
  inline float name(float x, float y) { return name##f(x, y); }
HOST_1(sqrt) HOST_1(cbrt) HOST_1(fabs) HOST_1(floor) HOST_1(ceil) HOST_1(trunc) HOST_1(rint)
HOST_1(round) HOST_1(nearbyint) HOST_1(exp) HOST_1(exp2) HOST_1(exp10) HOST_1(expm1) HOST_1(log)
HOST_1(log2) HOST_1(log10) HOST_1(log1p) HOST_1(sin) HOST_1(cos) HOST_1(tan) HOST_1(asin)
HOST_1(acos) HOST_1(atan) HOST_1(sinh) HOST_1(cosh) HOST_1(tanh) HOST_1(asinh) HOST_1(acosh)
HOST_1(atanh) HOST_1(erf) HOST_1(erfc) HOST_1(lgamma) HOST_1(tgamma)
HOST_2(pow) HOST_2(fmod) HOST_2(atan2) HOST_2(hypot) HOST_2(copysign) HOST_2(nextafter)
HOST_2(fmin) HOST_2(fmax) HOST_2(remainder)
extern "C" double fma(double, double, double), ldexp(double, int), frexp(double, int*);
extern "C" float fmaf(float, float, float), ldexpf(float, int), frexpf(float, int*);
inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
inline float ldexp(float x, int n) { return ldexpf(x, n); }
inline float frexp(float x, int* n) { return frexpf(x, n); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return 1 / sqrt(x); }

#define HOST_FLOAT(T, letter)                                         \
  inline bool isnan(T x) { return __builtin_isnan(x); }               \
  inline bool isinf(T x) { return __builtin_isinf(x); }               \
  inline bool isfinite(T x) { return __builtin_isfinite(x); }         \
  inline bool signbit(T x) { return __builtin_signbit(x); }           \
  inline T abs(T x) { return fabs(x); }                               \
  inline T min(T x, T y) { return fmin(x, y); }                       \
  inline T max(T x, T y) { return fmax(x, y); }                       \
  inline T __##letter##add_rn(T x, T y) { return x + y; }             \
  inline T __##letter##sub_rn(T x, T y) { return x - y; }             \
  inline T __##letter##mul_rn(T x, T y) { return x * y; }             \
  inline T __##letter##div_rn(T x, T y) { return x / y; }             \
  inline T __##letter##rcp_rn(T x) { return 1 / x; }                  \
  inline T __##letter##sqrt_rn(T x) { return sqrt(x); }
HOST_FLOAT(float, f) HOST_FLOAT(double, d)
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline double __fma_rn(double x, double y, double z) { return fma(x, y, z); }
inline float __double2float_rn(double x) { return x; }

#define HOST_INTEGER(T)                             \
  inline T abs(T x) { return x < 0 ? -x : x; }      \
  inline T min(T x, T y) { return x < y ? x : y; }  \
  inline T max(T x, T y) { return x > y ? x : y; }
HOST_INTEGER(int) HOST_INTEGER(long) HOST_INTEGER(long long)
HOST_INTEGER(unsigned) HOST_INTEGER(unsigned long) HOST_INTEGER(unsigned long long)
inline long long llabs(long long x) { return abs(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __umulhi(unsigned x, unsigned y) { return (unsigned long long)x * y >> 32; }
inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
  return (unsigned __int128)x * y >> 64;
}

#define HOST_BITS(name, From, To) inline To name(From x) { return __builtin_bit_cast(To, x); }
HOST_BITS(__int_as_float, int, float)
HOST_BITS(__uint_as_float, unsigned, float)
HOST_BITS(__float_as_int, float, int)
HOST_BITS(__float_as_uint, float, unsigned)
HOST_BITS(__longlong_as_double, long long, double)
HOST_BITS(__double_as_longlong, double, long long)

#define HOST_VECTORS(name, T)                                                   \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(16) name##4 { T x, y, z, w; };                                 \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
HOST_VECTORS(float, float) HOST_VECTORS(double, double) HOST_VECTORS(int, int)
HOST_VECTORS(uint, unsigned)
