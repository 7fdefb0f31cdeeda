"""What goes in comes out, bit for bit."""

import ctypes

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ndwire
from support.numerics import BFLOAT16, DTYPES


def echo(client, x):
    return client.call("expand_as", x, target_shape=np.shape(x))


def random_bits(shape, dtype):
    """Any bit pattern at all: signalling NaNs, subnormals and negative zero among them."""
    size = int(np.prod(shape)) * dtype.itemsize
    data = np.random.default_rng(0).integers(0, 2 if dtype.kind == "b" else 256, size, np.uint8)
    return np.frombuffer(data.tobytes(), dtype).reshape(shape)


def assert_identical(got, want):
    assert type(got) is np.ndarray
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert got.flags.writeable
    assert got.flags.c_contiguous
    assert got.tobytes() == want.tobytes()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (5, 700), (1025, 4099)], ids=str)
def test_every_dtype(client, dtype, shape):
    x = random_bits(shape, dtype)
    assert_identical(echo(client, x), x)


@pytest.mark.parametrize("shape", [(6, 10), (1500, 1400), (3, 1_300_000)], ids=str)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T,
        lambda x: x[::-1, ::2],
        lambda x: np.broadcast_to(x[:1], x.shape),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1),
    ],
    ids=["fortran", "stepped", "broadcast", "unaligned"],
)
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">c8"])
def test_any_stride_and_byte_order(client, shape, view, dtype):
    native = random_bits(shape, np.dtype(dtype).newbyteorder("<"))
    x = native.byteswap().view(dtype) if dtype.startswith(">") else native
    assert_identical(echo(client, view(x)), view(native))


@given(st.permutations([0, 1, 2]), st.lists(st.sampled_from([1, -1, 2]), min_size=3, max_size=3))
def test_random_layouts(client, axes, steps):
    x = random_bits((4, 5, 6), BFLOAT16).transpose(axes)[*(slice(None, None, s) for s in steps)]
    assert_identical(echo(client, x), x)


@pytest.mark.parametrize(
    "value",
    [True, 3, 2**63, -0.0, 1j, np.float16(2), np.longlong(1), [], [[1, 2]], (1.5, 2), range(3)],
    ids=repr,
)
def test_lists_and_scalars_become_arrays_as_in_numpy(client, value):
    assert_identical(echo(client, value), np.asarray(value))


class Exported:
    """A tensor of another library: it has DLPack, and nothing else."""

    def __init__(self, array, versioned=True, device=(1, 0)):
        self.array, self.versioned, self.device = array, versioned, device

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, **options):
        is_bfloat16 = self.array.dtype == BFLOAT16
        array = self.array.view(np.uint16) if is_bfloat16 else self.array
        capsule = array.__dlpack__(**options if self.versioned else {})
        if is_bfloat16:
            name, offset = (b"dltensor_versioned", 52) if self.versioned else (b"dltensor", 20)
            pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
                ("PyCapsule_GetPointer", ctypes.pythonapi)
            )
            ctypes.c_uint8.from_address(pointer(capsule, name) + offset).value = 4
        return capsule


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("versioned", [True, False])
def test_dlpack(client, dtype, versioned):
    x = random_bits((4, 6), dtype).copy()[:, ::2].T
    assert_identical(client.call("reshape", Exported(x, versioned), shape=x.shape), x)


def test_a_dlpack_tensor_on_a_gpu_is_refused(client):
    with pytest.raises(ndwire.InvalidArgument, match="not in CPU memory"):
        client.call("negative", Exported(np.ones(2), device=(2, 0)))


def test_a_kept_view_of_a_result_is_never_overwritten(client):
    x = np.ones(1 << 20)
    view = echo(client, x)[::2].reshape(2, -1)
    for _ in range(3):
        echo(client, -x)
    assert (view == 1).all()


@pytest.mark.skipif(psutil.virtual_memory().total < 10 << 30, reason="needs 10 GiB of memory")
@pytest.mark.slow
def test_above_2_gib(serve):
    x = np.arange(2**28 + 3, dtype=np.uint64)
    got = echo(serve().client, x)
    assert got.nbytes > 2 << 30
    assert np.array_equal(got, x)
