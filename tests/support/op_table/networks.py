import numpy as np

from support import networks
from support.numerics import REALS, sample
from support.op_table.row import Row, positive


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

ROWS = [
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
