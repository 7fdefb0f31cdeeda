"""CUDA C for each node of a loop. Arithmetic gives NumPy's bits, and never is undefined in C++.

A half-precision value is held in a float, and is rounded after each op, as the kernels round it.
"""

from ndwire.ops.dtypes import BFLOAT16, FLOAT32, FLOAT64, Dtype, is_half, kind

PRELUDE = r"""
typedef long long i64;
typedef unsigned long long u64;
#define INLINE static __device__ __forceinline__

template <class To, class From> INLINE To bits(From x) {
  union { From from; To to; } both;
  both.from = x;
  return both.to;
}
#define INF bits<float>(0x7F800000u)

#ifdef __CUDACC_RTC__
// A cast would flush a subnormal, since CuPy compiles with -ftz=true.
INLINE double widen(float x) { double y; asm("cvt.f64.f32 %0, %1;" : "=d"(y) : "f"(x)); return y; }
INLINE float from_float16(unsigned short x) {
  float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y;
}
INLINE unsigned short to_float16(float x) {
  unsigned short y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
}
INLINE unsigned short to_float16(double x) {
  unsigned short y; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y) : "d"(x)); return y;
}
INLINE u64 high_product(u64 x, u64 y) { return __umul64hi(x, y); }
#else
// The same for a host's compiler, with which kernels are checked where there is no GPU.
INLINE double widen(float x) { return x; }
INLINE float from_float16(unsigned short x) { return bits<_Float16>(x); }
template <class T> INLINE unsigned short to_float16(T x) {
  return bits<unsigned short>((_Float16)x);
}
INLINE u64 high_product(u64 x, u64 y) { return (unsigned __int128)x * y >> 64; }
#endif
INLINE unsigned high_product(unsigned x, unsigned y) { return (u64)x * y >> 32; }

INLINE float from_bfloat16(unsigned short x) { return bits<float>((unsigned)x << 16); }
INLINE unsigned short to_bfloat16(float x) {
  unsigned word = bits<unsigned>(x);
  return x != x ? 0x7FC0 : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
}

template <class T> INLINE T float_remainder(T x, T y) {
  T rest = fmod(x, y);
  return copysign(rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest, y);
}
template <class T> INLINE T float_quotient(T x, T y) {
  if (y == 0) return x / y;
  T rest = fmod(x, y), quotient = (x - rest) / y;
  if (rest != 0 && (rest < 0) != (y < 0)) quotient -= 1;
  T whole = floor(quotient);
  return copysign(quotient - whole > (T)0.5 ? whole + 1 : whole, x / y);
}
template <class T> INLINE T signed_remainder(T x, T y) {
  T rest = y == 0 || y == -1 ? 0 : x % y;
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}
template <class T> INLINE T signed_quotient(T x, T y) {
  if (y == 0 || y == -1) return y ? (T)(0 - (u64)x) : 0;
  return x / y - (x % y != 0 && (x < 0) != (y < 0));
}
"""

# In these, x, y and z are the operands. For floats, f is the suffix of C's functions. For integers,
# U is an unsigned type that wraps, and `width` counts the bits.
_ANY = {
    "where": "{x} ? {y} : {z}",
    "equal": "{x} == {y}",
    "not_equal": "{x} != {y}",
    "less": "{x} < {y}",
    "less_equal": "{x} <= {y}",
    "greater": "{x} > {y}",
    "greater_equal": "{x} >= {y}",
}
_BITS = _ANY | {
    "bitwise_and": "{x} & {y}",
    "bitwise_or": "{x} | {y}",
    "bitwise_xor": "{x} ^ {y}",
    "maximum": "{x} > {y} ? {x} : {y}",
    "minimum": "{x} < {y} ? {x} : {y}",
}
_INTEGER = _BITS | {
    "add": "({U}){x} + ({U}){y}",
    "subtract": "({U}){x} - ({U}){y}",
    "multiply": "({U}){x} * ({U}){y}",
    "negative": "0 - ({U}){x}",
    "invert": "~{x}",
    "left_shift": "({U}){y} < {width} ? ({U}){x} << {y} : 0",
}
_SAME_NAME = (
    *("sqrt", "cbrt", "floor", "ceil", "trunc", "rint", "erf", "exp", "exp2", "expm1"),
    *("log", "log2", "log10", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh"),
)
_INVERTED = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_EXPRESSIONS = {
    "b": _BITS
    | {
        "add": "{x} | {y}",
        "multiply": "{x} & {y}",
        "logical_and": "{x} & {y}",
        "logical_or": "{x} | {y}",
        "logical_xor": "{x} ^ {y}",
        "logical_not": "!{x}",
        "invert": "!{x}",
    },
    "i": _INTEGER
    | {
        "abs": "{x} < 0 ? 0 - ({U}){x} : ({U}){x}",
        "sign": "({x} > 0) - ({x} < 0)",
        "floor_divide": "signed_quotient({x}, {y})",
        "remainder": "signed_remainder({x}, {y})",
        "fmod": "{y} == 0 || {y} == -1 ? 0 : {x} % {y}",
        "right_shift": "{x} >> (({U}){y} < {width} ? {y} : {width} - 1)",
    },
    "u": _INTEGER
    | {
        "abs": "{x}",
        "sign": "{x} != 0",
        "floor_divide": "{y} ? {x} / {y} : 0",
        "remainder": "{y} ? {x} % {y} : 0",
        "fmod": "{y} ? {x} % {y} : 0",
        "right_shift": "{y} < {width} ? {x} >> {y} : 0",
    },
    "f": _ANY
    | {name: name + "{f}({x})" for name in _SAME_NAME}
    | {f"arc{name}": f"a{name}" + "{f}({x})" for name in _INVERTED}
    | {name: name + "{f}({x}, {y})" for name in ("copysign", "fmod", "hypot", "fmax", "fmin")}
    | {
        "add": "{x} + {y}",
        "subtract": "{x} - {y}",
        "multiply": "{x} * {y}",
        "divide": "{x} / {y}",
        "negative": "-{x}",
        "abs": "fabs{f}({x})",
        "sign": "{x} != {x} ? {x} : ({x} > 0) - ({x} < 0)",
        "maximum": "{x} > {y} || {x} != {x} ? {x} : {y}",
        "minimum": "{x} < {y} || {x} != {x} ? {x} : {y}",
        "floor_divide": "float_quotient({x}, {y})",
        "remainder": "float_remainder({x}, {y})",
        "power": "{y} == 2 ? {x} * {x} : pow{f}({x}, {y})",
        "arctan2": "atan2{f}({x}, {y})",
        "expit": "1 / (1 + exp{f}(-{x}))",
        "logaddexp": "{x} == {y} ? {x} + 0.693147180559945309{f}"
        " : fmax{f}({x}, {y}) + log1p{f}(exp{f}(-fabs{f}({x} - {y})))",
        "isnan": "{x} != {x}",
        "isinf": "fabs{f}({x}) == INF",
        "isfinite": "fabs{f}({x}) < INF",
        "signbit": "copysign{f}(1.0{f}, {x}) < 0",
    },
}
_NEEDS_NO_ROUNDING = ("where", "negative", "abs", "maximum", "minimum")
_INTEGER_TYPES = {1: "char", 2: "short", 4: "int", 8: "long long"}


def has_expression(op: str, operand: Dtype) -> bool:
    """Says whether a kernel can apply a ufunc to operands of that dtype."""
    return op in _EXPRESSIONS[kind(operand)]


def value_type(dtype: Dtype) -> str:
    """Names the type that holds an element while it is worked on."""
    if kind(dtype) == "f":
        return "double" if dtype == FLOAT64 else "float"
    if dtype.kind == "b":
        return "bool"
    return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {_INTEGER_TYPES[dtype.itemsize]}"


def memory_type(dtype: Dtype) -> str:
    """Names the type of an element in memory."""
    if is_half(dtype) or dtype.kind == "b":
        return f"unsigned {_INTEGER_TYPES[dtype.itemsize]}"
    return value_type(dtype)


def from_memory(x: str, dtype: Dtype) -> str:
    return f"from_{dtype.name}({x})" if is_half(dtype) else x


def to_memory(x: str, dtype: Dtype) -> str:
    if dtype == BFLOAT16:
        x = f"(float)({x})"
    return f"to_{dtype.name}({x})" if is_half(dtype) else x


def cast(x: str, source: Dtype, target: Dtype) -> str:
    """Converts as `astype` does. A float never becomes an integer here."""
    if is_half(target):
        return from_memory(to_memory(x if source == FLOAT64 else f"(float){x}", target), target)
    if target == FLOAT64 and value_type(source) == value_type(FLOAT32):
        return f"widen({x})"
    return f"({value_type(target)}){x}"


def apply(op: str, operand: Dtype, result: Dtype, *args: str) -> str:
    """Applies an op to variables, the last of which has the dtype `operand`."""
    text = _EXPRESSIONS[kind(operand)][op].format(
        **dict(zip("xyz", args, strict=False)),
        f="" if operand == FLOAT64 else "f",
        U="u64" if operand.itemsize == 8 else "unsigned",
        width=8 * operand.itemsize,
    )
    text = f"({value_type(result)})({text})"
    return text if op in _NEEDS_NO_ROUNDING else from_memory(to_memory(text, result), result)


def identity(combine: str, dtype: Dtype) -> str:
    """Writes the number that a reduction starts from."""
    is_least = combine == "maximum"
    if combine == "add":
        return "0"
    if kind(dtype) == "f":
        return "-INF" if is_least else "INF"
    if dtype.kind == "i":
        most = (1 << 8 * dtype.itemsize - 1) - 1
        return f"-{most}LL - 1" if is_least else f"{most}LL"
    return "0" if is_least else f"({value_type(dtype)})-1"
