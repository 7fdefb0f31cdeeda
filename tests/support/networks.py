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
