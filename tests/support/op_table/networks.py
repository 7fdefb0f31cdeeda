import numpy as np
import scipy.ndimage

from support import networks
from support.numerics import REALS, sample
from support.op_table.row import ORDERED, Row, distinct, positive


def row(op, inputs, dtypes=REALS, **attrs):
    def reference(*arrays):
        return getattr(networks, op)(
            *[x if x.dtype in dtypes else x * 1.0 for x in arrays], **attrs
        )

    return Row(op, inputs, reference, attrs=attrs, dtypes=dtypes)


def float_mask(rng, dtype):
    return sample(rng, (2, 3), dtype if dtype in REALS else float)


# The second query sees no key.
MASK = np.array([[1, 0, 1], [0, 0, 0]], bool)

POOL = {"kernel": (3, 2), "stride": 2, "padding": (1, 0), "dilation": (1, 2), "ceil_mode": True}

ROWS = [
    row("conv", [(2, 4, 4, 3), (2, 2, 2, 2), (2,)], stride=(2, 1), padding=(1, 0, 0, 1), groups=2),
    row("conv", [(1, 2, 7), (3, 2, 2)], stride=3, dilation=2),
    row("conv_transpose", [(2, 2, 2, 3), (2, 2, 2, 2), (4,)], stride=(2, 1), padding=1, groups=2),
    row("conv_transpose", [(1, 2, 2), (2, 1, 3)], stride=2, dilation=2, output_padding=2),
    row("max_pool", [distinct((2, 1, 4, 4))], ORDERED, **POOL),
    row("max_pool_indices", [distinct((2, 1, 4, 4))], ORDERED, **POOL),
    row("avg_pool", [(2, 1, 4, 4)], count_include_pad=False, **POOL),
    row("avg_pool", [(1, 2, 5)], kernel=2, padding=(1, 0)),
    Row(
        "resize",
        [(2, 3, 4)],
        lambda x: scipy.ndimage.zoom(x, (1, 2, 0.75), order=1, mode="nearest", grid_mode=True),
        attrs={"size": (6, 3)},
        dtypes=REALS,
    ),
    Row(
        "resize",
        [(2, 3)],
        lambda x: x.repeat(2, axis=1),
        attrs={"size": 6, "mode": "nearest", "coordinates": "asymmetric", "rounding": "floor"},
    ),
    row("gelu", [(2, 3)]),
    row("gelu", [(2, 3)], approximate="tanh"),
    row("layer_norm", [(2, 2, 3), (2, 3), (3,)], axis=1, eps=0.01),
    row("rms_norm", [(2, 3), (3,)]),
    row("group_norm", [(2, 4, 2), (4,), (4,)], groups=2),
    row("batch_norm", [(2, 2, 3), (2,), (2,)]),
    row("batch_norm", [(2, 2, 3), (2,), (2,), (2,), positive((2,))]),
    row("attention", [(4, 2, 2), (2, 3, 2), (2, 3, 1), float_mask], causal=True),
    Row(
        "attention",
        [(2, 2), (3, 2), (3, 2), MASK],
        lambda query, key, value, _: networks.attention(query, key, value, MASK, scale=0.7),
        attrs={"scale": 0.7},
        dtypes=REALS,
    ),
]
