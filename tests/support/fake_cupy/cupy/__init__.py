"""A stand-in for CuPy, over NumPy, that counts its calls and runs CUDA source on the host.

It has only the names that ndwire uses: `make test-cuda` checks them against the real CuPy. As in
CuPy, host and device arrays do not mix, reductions give 0-d arrays, and casts flush float32
subnormals to zero. `_quirks.py` has its other differences from NumPy.
"""

import operator
from functools import wraps
from types import SimpleNamespace

import numpy as np

from cupy import _cublas, _quirks, _raw, cuda
from cupy._costs import cost_of
from cupy._counts import note
from cupy._signatures import signature_of

__version__ = "0+fake"

RawKernel, RawModule = _raw.RawKernel, _raw.RawModule
cuda.compiler = SimpleNamespace(
    CompileException=_raw.CompileException, compile_using_nvrtc=_raw.compile_using_nvrtc
)
cuda.driver = SimpleNamespace(CUDADriverError=_raw.CUDADriverError)
cuda.get_cublas_handle = _cublas.get_cublas_handle
cuda.cublas = SimpleNamespace(
    **{name: getattr(_cublas, name) for name in ("setMathMode", "gemmEx", "gemmStridedBatchedEx")}
)
cuda.Module = _raw.Module
cuda.function = SimpleNamespace(Module=_raw.Module)


def _unwrap(value, seen):
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, ndarray):
        if value._memory.device != cuda.current.device:
            raise ValueError("the array is on another device")
        seen.append(value)
        return value._host
    if isinstance(value, tuple | list):
        return tuple(_unwrap(each, seen) for each in value)
    return value


def _wrap(result, seen):
    if isinstance(result, tuple):
        return tuple(_wrap(each, seen) for each in result)
    if not isinstance(result, np.ndarray | np.generic):
        return result
    result = np.asarray(result)
    for source in seen:
        if np.may_share_memory(result, source._host):
            return ndarray(result, source._memory)
    return ndarray(result, cuda.current.allocator(result.nbytes))


def _kernel(function, launches=True, name=None):
    """Makes a function of host arrays into one of device arrays. `_costs.py` knows it by name."""
    name = name or function.__name__.removeprefix("_")
    signature = signature_of(name, function)

    def run(*args, **options):
        signature.bind(*args, **options)
        if launches:
            cuda.launch()
        seen = []
        options = {key: _unwrap(value, seen) for key, value in options.items()}
        args = _unwrap(args, seen)
        with np.errstate(all="ignore"):
            result = function(*args, **options)
        if launches:
            cost = cost_of(name, result, args, options)
            if any(cost):
                cuda.spend_on(name, [x for x in (*args, result) if isinstance(x, np.ndarray)])
            for kind, amount in cost._asdict().items():
                if amount:
                    note(kind, name, int(amount))
        return _wrap(result, seen)

    run.__signature__ = signature
    return run


def _flushed(x, dtype):
    if isinstance(x, np.ndarray) and x.dtype in (np.float32, np.complex64) and x.dtype != dtype:
        return np.where(np.abs(x) < np.finfo(np.float32).tiny, x * 0, x)
    return x


class ndarray:
    __array_ufunc__ = None

    def __init__(self, host, memory):
        self._host = host
        self._memory = memory

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __len__(self):
        return len(self._host)

    def __getitem__(self, key):
        gathers = any(isinstance(each, ndarray) for each in (key if type(key) is tuple else [key]))
        return (_gather if gathers else _slice)(self, key)

    @property
    def data(self):
        return cuda.MemoryPointer(self._memory, self._host.ctypes.data)

    def set(self, array, /, stream):
        self._check_copy(array)
        note("bytes_to_device", "set", self.nbytes)
        stream.copy_later(self._host, array)

    def get(self, stream, *, out, blocking):
        self._check_copy(out)
        cuda.hold("downloads")
        note("bytes_to_host", "get", self.nbytes)
        stream.copy_later(out, self._host)
        if blocking:
            stream.synchronize()

    def _check_copy(self, array):
        assert (array.shape, array.dtype) == (self.shape, self.dtype)
        assert self.flags.c_contiguous
        cuda.require_pinned(array)

    astype = _kernel(
        lambda x, dtype, order="K", copy=True: _flushed(x, dtype).astype(dtype, order, copy=copy),
        name="astype",
    )
    sort = _kernel(_quirks.sort)
    __setitem__ = _kernel(_quirks.setitem)
    argmax, argmin = (_kernel(_quirks.position(each)) for each in (np.argmax, np.argmin))
    take = _kernel(lambda x, indices, axis: x.take(indices, axis, mode="wrap"), name="take")


_gather, _slice = (_kernel(operator.getitem, launches) for launches in (True, False))


def _method(name, launches=True):
    return _kernel(lambda x, *args, **options: getattr(x, name)(*args, **options), launches, name)


for _name in ("shape", "dtype", "size", "ndim", "nbytes", "flags", "strides", "itemsize"):
    setattr(ndarray, _name, property(lambda self, name=_name: getattr(self._host, name)))
for _name in ("T", "real", "imag"):
    setattr(ndarray, _name, property(_kernel(lambda x, name=_name: getattr(x, name), False)))
for _name in ("view", "transpose", "swapaxes", "diagonal"):
    setattr(ndarray, _name, _method(_name, launches=False))
for _name in ("reshape", "copy", "fill", "sum", "prod", "max", "min", "any", "all", "dot", "item"):
    setattr(ndarray, _name, _method(_name))
for _name in (
    *("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "floordiv", "mod", "neg"),
    *(
        "and",
        "or",
        "invert",
        "rshift",
        "iadd",
        "imul",
        "itruediv",
        "ixor",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
    ),
    *("ge", "bool", "int", "float"),
):
    setattr(ndarray, f"__{_name}__", _method(f"__{_name}__"))
for _name in (
    *("zeros", "full", "arange", "asarray", "ascontiguousarray", "broadcast_to", "moveaxis"),
    *("stack", "take_along_axis", "searchsorted", "count_nonzero", "flatnonzero", "where"),
    "concatenate",
    *("add", "subtract", "multiply", "divide", "negative", "positive", "conjugate", "abs", "sign"),
    *("square", "sqrt", "reciprocal", "hypot", "copysign", "nextafter"),
    *("maximum", "minimum", "fmax", "frexp", "ldexp", "floor", "ceil", "trunc", "rint"),
    *("exp", "log", "log1p", "log2", "log10", "logaddexp", "sin", "cos", "tan", "sinh", "cosh"),
    *("tanh", "arcsin", "arccos", "arctan", "arctan2", "arcsinh", "arccosh", "arctanh"),
    *("isfinite", "isinf", "isnan", "signbit", "bitwise_and", "bitwise_or", "bitwise_xor"),
    *("invert", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("cbrt", "exp2", "fmin", "gcd", "lcm", "absolute", "fabs", "heaviside", "float_power"),
    *("deg2rad", "rad2deg", "radians", "degrees"),
    *("cumsum", "cumprod"),
):
    globals()[_name] = _kernel(getattr(np, _name))
for _name in (
    *("floor_divide", "remainder", "left_shift", "right_shift", "expm1", "power", "fmod"),
    "argsort",
):
    globals()[_name] = _kernel(getattr(_quirks, _name))
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    globals()[_name] = _kernel(_quirks.logical(getattr(np, _name)), name=_name)
for _name in ("add", "maximum"):
    globals()[_name].at = _kernel(_quirks.at(getattr(np, _name)))


def _empty(shape, dtype):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(0x7F)
    return array


def _matmul(a, b, out=None):
    if a.dtype.kind in "biu" and a.shape[-2] > 65535 * 128:
        raise RuntimeError("CUDA_ERROR_INVALID_VALUE: invalid argument")
    return np.matmul(a, b, out=out)


def _solver(function):
    @wraps(function)
    def solve(*args, **options):
        assert cuda.current.linalg == "raise", "a failure of cuSOLVER would be silent"
        cuda.check_library_memory()
        if function.__name__ in ("eigh", "eigvalsh") and (x := args[0]).ndim > 2:
            # This is the workspace that syevjBatched asks for, even for 4 by 4 matrices.
            empty((len(x), 1049), x.dtype)
        if cuda.told_to("solver"):
            raise np.linalg.LinAlgError("Error reported by gesvd in cuSOLVER. devInfo = 1")
        return function(*args, **options)

    return _kernel(solve)


matmul = _kernel(_matmul)
_as_strided = _kernel(
    lambda x, shape, strides: _quirks.as_strided(x, shape, strides), launches=False
)
lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=_as_strided))
empty = _kernel(_empty, launches=False)
copyto = _kernel(
    lambda out, x, **options: np.copyto(out, _flushed(x, out.dtype), **options), name="copyto"
)
linalg = SimpleNamespace(
    **{name: _solver(getattr(_quirks, name)) for name in ("solve", "svd", "eigh")},
    **{
        name: _solver(getattr(np.linalg, name))
        for name in ("eigvalsh", "cholesky", "inv", "slogdet", "qr")
    },
)
_plans = SimpleNamespace(set_size=lambda size: None, clear=lambda: None)
fft = SimpleNamespace(
    config=SimpleNamespace(get_plan_cache=lambda: _plans),
    irfft=_kernel(_quirks.irfft),
    **{name: _kernel(getattr(np.fft, name)) for name in ("fft", "ifft", "rfft")},
)
