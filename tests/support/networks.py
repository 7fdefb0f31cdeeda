"""The layers of neural networks by their definitions, in plain NumPy and loops."""

import numpy as np
import scipy.special


def gelu(x, approximate="none"):
    if approximate == "none":
        return x * scipy.special.ndtr(x)
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def standard(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def layer_norm(x, weight=1, bias=0, axis=-1, eps=1e-5):
    return standard(x, tuple(range(axis % x.ndim, x.ndim)), eps) * weight + bias


def rms_norm(x, weight=1, eps=1e-5):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + eps) * weight


def group_norm(x, weight, bias, groups, eps=1e-5):
    parts = [layer_norm(part, axis=1, eps=eps) for part in np.split(x, groups, axis=1)]
    return np.moveaxis(np.moveaxis(np.concat(parts, 1), 1, -1) * weight + bias, -1, 1)


def batch_norm(x, weight=1, bias=0, mean=None, variance=None, eps=1e-5):
    x, axes = np.moveaxis(x, 1, -1), tuple(range(x.ndim - 1))
    normal = standard(x, axes, eps) if mean is None else (x - mean) / np.sqrt(variance + eps)
    return np.moveaxis(normal * weight + bias, -1, 1)


def attention(query, key, value, mask=None, causal=False, scale=None):
    if query.ndim > 2:
        key, value = (np.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    return np.nan_to_num(scipy.special.softmax(scores, -1)) @ value


def _taps(sizes, counts, kernel, stride, padding, dilation):
    """Yields each position, each element of its window, and where in the image that lies."""
    rank = len(sizes)
    stride, dilation = (np.broadcast_to(each, rank) for each in (stride, dilation))
    before = np.resize(padding, 2 * rank)[:rank]
    for position in np.ndindex(*counts):
        for tap in np.ndindex(*kernel):
            place = position * stride + tap * dilation - before
            if ((place >= 0) & (place < sizes)).all():
                yield position, tap, tuple(place)


def _slack(rank, kernel, padding, dilation):
    """How much longer the padding is than the window, on each axis."""
    return np.resize(padding, (2, rank)).sum(0) - (np.subtract(kernel, 1) * dilation + 1)


def _all_channels(weight, groups):
    """The weight of the same layer in one group."""
    rows, columns = len(weight) // groups, weight.shape[1]
    whole = np.zeros((len(weight), columns * groups, *weight.shape[2:]), weight.dtype)
    for g in range(groups):
        band = slice(g * rows, (g + 1) * rows)
        whole[band, g * columns : (g + 1) * columns] = weight[band]
    return whole


def conv(x, weight, bias=0, stride=1, padding=0, dilation=1, groups=1):
    sizes, kernel, weight = x.shape[2:], weight.shape[2:], _all_channels(weight, groups)
    counts = (sizes + _slack(len(sizes), kernel, padding, dilation)) // stride + 1
    out = np.zeros((len(x), *counts, len(weight)), x.dtype)
    for position, tap, place in _taps(sizes, counts, kernel, stride, padding, dilation):
        out[:, *position] += x[..., *place] @ weight[..., *tap].T
    return np.moveaxis(out + bias, -1, 1)


def conv_transpose(x, weight, bias=0, stride=1, padding=0, output_padding=0, dilation=1, groups=1):
    counts, kernel, weight = x.shape[2:], weight.shape[2:], _all_channels(weight, groups)
    slack = _slack(len(counts), kernel, padding, dilation)
    sizes = np.subtract(counts, 1) * stride - slack + output_padding
    out = np.zeros((len(x), *sizes, weight.shape[1]), x.dtype)
    for position, tap, place in _taps(sizes, counts, kernel, stride, padding, dilation):
        out[:, *place] += x[..., *position] @ weight[..., *tap]
    return np.moveaxis(out + bias, -1, 1)


def _pool(combine, x, kernel, stride=None, padding=0, dilation=1, ceil_mode=False):
    """Calls `combine(places, position)` with the flat indices in each window."""
    sizes, rank = x.shape[2:], x.ndim - 2
    kernel, stride = np.broadcast_to(kernel, rank), kernel if stride is None else stride
    steps = (sizes + _slack(rank, kernel, padding, dilation)) / stride
    counts = (np.ceil if ceil_mode else np.floor)(steps).astype(int) + 1
    counts -= ceil_mode & ((counts - 1) * stride >= sizes + np.resize(padding, rank))
    windows = {position: [] for position in np.ndindex(*counts)}
    for position, _, place in _taps(sizes, counts, kernel, stride, padding, dilation):
        windows[position].append(np.ravel_multi_index(place, sizes))
    flat = x.reshape(*x.shape[:2], -1)
    results = [combine(flat[..., places], np.array(places)) for places in windows.values()]
    return np.stack(results, -1).reshape(*x.shape[:2], *counts)


def max_pool(x, **attrs):
    return _pool(lambda values, places: values.max(-1), x, **attrs)


def max_pool_indices(x, **attrs):
    return _pool(lambda values, places: places[values.argmax(-1)], x, **attrs)


def avg_pool(x, count_include_pad=True, padding=0, **attrs):
    if count_include_pad:
        x, padding = np.pad(x, [(0, 0), (0, 0), *np.resize(padding, (2, x.ndim - 2)).T]), 0
    return _pool(lambda values, places: values.mean(-1), x, padding=padding, **attrs)


def random_conv(rng, dtype, channels=3, size=7):
    """Draws x, a weight, a bias and attributes, with up to so many channels in a group."""
    rank, groups = rng.integers(1, 4), rng.choice([1, 1, 2, 3])
    kernel, dilation = rng.integers(1, 4, rank), rng.integers(1, 3, rank)
    own, filters = rng.integers(1, channels + 1, 2)
    sizes = (kernel - 1) * dilation + rng.integers(3, 3 + size // rank + 1, rank)
    shapes = (rng.integers(1, 3), groups * own, *sizes), (groups * filters, own, *kernel)
    attrs = {
        "stride": rng.choice([1, 1, 2, 3], rank),
        "padding": rng.integers(-1, 3, 2 * rank),
        "dilation": dilation,
        "groups": groups,
    }
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in (*shapes, groups * filters)]
    return *arrays, attrs
