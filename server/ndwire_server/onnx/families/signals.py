"""Fourier transforms and mel filters. ONNX keeps a complex number's parts along a last axis."""

import math

from ndwire.ops.dtypes import FLOAT64, Dtype, complex_dtype
from ndwire.ops.spec import invalid, normalise_axis
from ndwire.ops.term import Term
from ndwire_server.onnx.rules import Node, rule


def _joined(x: Term) -> Term:
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise invalid(f"the last axis must have size 1 or 2, for the parts of a number, in {x}")
    if x.shape[-1] == 1:
        # In single precision, the rounding of a signal's mean would swamp its small terms.
        return x.reshape(x.shape[:-1]).astype(FLOAT64)
    real, imag = (x.cut(-1, i, i + 1).astype(complex_dtype(x.dtype)) for i in range(2))
    return (real + imag * 1j).reshape(x.shape[:-1])


def _parts(z: Term, dtype: Dtype) -> Term:
    parts = z.real.op("stack", z.op("imag"), axis=-1) if z.is_complex else z.with_axis(-1)
    return parts.astype(dtype)


def _forward(z: Term, length: int, axis: int, onesided: int) -> Term:
    if onesided and not z.is_complex:
        return z.op("rfft", n=length, axis=axis)
    spectrum = z.astype(complex_dtype(z.dtype)).op("fft", n=length, axis=axis)
    return spectrum.cut(axis, 0, length // 2 + 1) if onesided else spectrum


@rule("DFT")
def _dft(
    node: Node,
    x: Term,
    length: Term | None = None,
    axis: Term | int = -2,
    *,
    inverse: int,
    onesided: int,
) -> Term:
    z, along = _joined(x), normalise_axis(node.number(axis), x)
    size = z.shape[along]
    n = node.number(length) if length else 2 * (size - 1) if inverse and onesided else size
    if not inverse:
        return _parts(_forward(z, n, along, onesided), x.dtype)
    z = z.astype(complex_dtype(z.dtype))
    return _parts(z.op("irfft" if onesided else "ifft", n=n, axis=along), x.dtype)


@rule("STFT")
def _stft(
    node: Node,
    signal: Term,
    frame_step: Term,
    window: Term | None = None,
    frame_length: Term | None = None,
    *,
    onesided: int,
) -> Term:
    # PyTorch leaves out the axis of the parts.
    z = _joined(signal.with_axis(2) if signal.ndim == 2 else signal)
    (_, size), step = z.shape, node.number(frame_step)
    length = node.number(frame_length) if frame_length else window.size if window else size
    if step < 1 or not 0 < length <= size:
        raise invalid(f"frames of {length} every {step} do not fit the signal {signal}")
    starts = node.emit("arange", stop=size - length + 1, step=step)
    frames = z.op("take", starts.with_axis(1) + node.emit("arange", stop=length), axis=1)
    frames = frames * window.reshape([length]) if window else frames
    return _parts(_forward(frames, length, 2, onesided), signal.dtype)


@rule("MelWeightMatrix")
def _mel_weight_matrix(node: Node, *inputs: Term, output_datatype: Dtype) -> Term:
    bands, length, rate, low, high = map(node.number, inputs)
    # The mel scale is linear in this logarithm. ONNX's edges stop one step short of the highest.
    low, high = math.log1p(low / 700), math.log1p(high / 700)
    mels = node.emit("arange", stop=bands + 2, dtype=FLOAT64) * ((high - low) / (bands + 2)) + low
    edges = (mels.op("expm1") * 700 * (length + 1)) // rate
    left, centre, right = (edges.cut(0, i, i + bands) for i in range(3))
    bins = node.emit("arange", stop=length // 2 + 1, dtype=FLOAT64).with_axis(1)
    rising = (bins - left) / (centre - left).op("maximum", 1)
    falling = (right - bins) / (right - centre).op("maximum", 1)
    weights = bins.equal(centre).choose(1, (bins < centre).choose(rising, falling))
    return weights.op("maximum", 0).astype(output_datatype)
