import numpy
import pytest

from ndwire.numpy.fft import fft
from support.numpy_cases import assert_same_outcome, cases, check


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
@cases("""
F(v), F(i, 7), F(t, 2, 1, "ortho"), F(f, axis=0, norm="forward"), F(m), F(e)
F(z)
F(f.astype("float16")).dtype
F(a, 0)
F(a, axis=2)
F(a, norm="unit")
""")
def test_one_axis(name, source):
    check(f"F = np.fft.{name}; {source}")


@cases("""
o = np.empty((3, 4), complex); np.fft.fft(a, out=o) is o, o
o = np.empty((3, 6)); np.fft.irfft(z, out=o) is o, o
np.fft.fft(a, out=np.empty((3, 4)))
np.fft.fft(a, out=np.empty((3, 5), complex))
""")
def test_out(source):
    check(source)


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
@cases("""
F2(t), F2(f, (4, 5)), F2(t, axes=(1, 0), norm="ortho"), FN(t), FN(i, (-1, 6), (1, 0))
FN(t, (2, 5)), FN(a, (None, 3), (0, 1)), FN(a, axes=(1, 1)), FN(v)
FN(a, axes=())
o = np.empty_like(FN(a)); FN(a, out=o) is o, o
FN(a, (2,), (0, 1))
F2(v)
""")
def test_several_axes(name, source):
    check(f"F2, FN = np.fft.{name}2, np.fft.{name}n; {source}")


@cases("""
np.fft.fftfreq(8), np.fft.fftfreq(5, 0.1), np.fft.fftfreq(k[0], v[0]), np.fft.fftfreq(1)
np.fft.rfftfreq(8), np.fft.rfftfreq(5, d=v[1] - v[0])
np.fft.fftfreq(2.0)
np.fft.fftfreq(0)
np.fft.fftshift(t), np.fft.fftshift(i, 0), np.fft.ifftshift(t, (1, -1)), np.fft.ifftshift([1, 2, 3])
np.fft.fftshift(a, 2)
""")
def test_frequencies(source):
    check(source)


def test_a_function_can_be_imported_from_the_submodule():
    assert_same_outcome(fft([1, 2, 3]), numpy.fft.fft([1, 2, 3]))
