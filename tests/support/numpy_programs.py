"""Writes random NumPy programs, a line at a time, of views, writes, copies and reads.

Each line suits the arrays that the lines before it left. None depends on what NumPy leaves
unspecified, such as the order of overlapping writes through `flat` or a mask.
"""

import math
import random

import numpy

_DTYPES = "f8", "f8", "f4", "i8", "i4", "c16", "?"
# Bytes are only seen as numbers of their own kind, so that no NaN's payload is compared.
_SAME_BYTES = ("i8", "i4", "u2", "i1"), ("f8", "c16")
_MAX_LIVE = 8
_MAX_SIZE = 50_000


class Author(random.Random):
    """Chooses lines. `live` maps the names that they have bound to NumPy's arrays."""

    def line(self, live):
        self.live = live
        new = f"x{self.randrange(_MAX_LIVE)}"
        if not live or self.random() < 0.06:
            return f"{new} = {self.fresh(self.shape(), self.choice(_DTYPES))}"
        name = self.choice(sorted(live))
        kind = self.choices([self.view, self.copy, self.write, self.read], [6, 3, 8, 3])[0]
        options = [each for each in kind(name, live[name]) if each]
        return f"{new} = " * (kind in (self.view, self.copy)) + self.choice(options)

    def shape(self):
        if self.random() < 0.15:
            # The client keeps no copy of so large an array.
            return self.choice([(12_000,), (120, 100), (20, 24, 25)])
        return tuple(self.choice([1, 2, 3, 4, 4, 6]) for _ in range(self.choice([1, 2, 2, 3])))

    def fresh(self, shape, dtype):
        numbers = f"arange({math.prod(shape)}).reshape({shape}) * {self.randint(2, 9)} % 11"
        return self.choice(
            [
                f"np.array(np.{numbers}, '{dtype}', order='{self.choice('CCF')}')",
                f"np.array(numpy.{numbers}, '{dtype}', order='{self.choice('CCF')}')",
                f"np.ones({shape}, '{dtype}')",
            ]
        )

    def span(self, size):
        ends = [self.choice(["", self.randint(-size, size)]) for _ in range(2)]
        step = self.choice([1, 1, -1, 2, -2, 3])
        if not range(size)[slice(*[end if end != "" else None for end in ends], step)]:
            ends = ends if self.random() < 0.05 else ["", ""]
        return f"{ends[0]}:{ends[1]}:{step}"

    def key(self, a):
        """A key that gives a view."""
        items = [
            str(self.randrange(-size, size)) if size and self.random() < 0.25 else self.span(size)
            for size in a.shape[: self.randint(0, a.ndim)]
        ]
        if a.ndim < 4 and self.random() < 0.15:
            items.insert(self.randint(0, len(items)), "None")
        return ", ".join([*items, "..."])

    def element(self, a):
        return str(tuple(self.randrange(-size, size) for size in a.shape))

    def fancy(self, a):
        """A key with index arrays or a mask, for an array that has axes and elements."""
        axis, count = self.randrange(a.ndim), self.randint(1, 4)
        lists = [str([self.randrange(-n, n) for _ in range(count)]) for n in a.shape]
        return self.choice(
            [
                ":, " * axis + lists[axis],
                ":, " * axis + f"np.array({lists[axis]}) + 0",
                ", ".join(lists),
                f"{lists[0]}, ..., {lists[-1]}" if a.ndim > 1 else lists[0],
                self.mask(a.shape),
                self.mask(a.shape[:1]),
            ]
        )

    def mask(self, shape):
        return f"(np.arange({math.prod(shape)}).reshape({shape}) % {self.randint(2, 3)} == 0)"

    def factors(self, size):
        shape = []
        for _ in range(self.randint(0, 2)):
            shape.append(self.choice([n for n in range(1, 7) if size % n == 0]))
            size //= shape[-1]
        return (*shape, size)

    def operand(self, a):
        """Something that broadcasts to an array, and may share its memory."""
        fitting = [
            name
            for name, other in sorted(self.live.items())
            if numpy.can_cast(other.dtype, a.dtype, "same_kind")
            and other.ndim <= a.ndim
            and all(
                n in (1, want) for n, want in zip(other.shape[::-1], a.shape[::-1], strict=False)
            )
        ]
        number = "True" if a.dtype == bool else str(self.randint(0, 3))
        tail = a.shape[self.randint(0, a.ndim) :]
        return self.choice([number, self.fresh(tail, a.dtype), *fitting, *fitting])

    def view(self, x, a):
        order, axes = self.choice("CCFA"), self.sample(range(a.ndim), a.ndim)
        others = [each for each in _SAME_BYTES if a.dtype in each]
        return [
            *[f"{x}[{self.key(a)}]"] * 4,
            f"{x}.T",
            f"{x}.transpose({axes})",
            f"{x}.reshape({self.factors(a.size)}, order={order!r})",
            f"{x}.ravel({self.choice('CCFAK')!r})",
            f"{x}.squeeze()",
            f"np.asarray({x}, order={order!r})",
            a.dtype.kind == "c" and f"{x}.{self.choice(['real', 'imag'])}",
            a.ndim < 4 and a.size < _MAX_SIZE and f"np.broadcast_to({x}, {(2, *a.shape)})",
            a.ndim > 1 and f"{x}.diagonal({self.randint(-1, 1)})",
            a.ndim > 1 and 0 < len(a) < 30 and f"list({x})[{self.randrange(len(a))}]",
            a.ndim > 1 and f"np.rot90({x}, {self.randrange(4)})",
            0 < a.ndim < 4
            and a.shape[-1] > 1
            and a.size < _MAX_SIZE
            and f"np.lib.stride_tricks.sliding_window_view({x}, 2, -1)",
            f"np.expand_dims({x}, {self.randint(0, a.ndim)})" if a.ndim < 4 else f"{x}.view()",
            a.ndim and f"np.array_split({x}, 2, {axes[0]})[{self.randrange(2)}]",
            others and self.is_aligned(a) and f"{x}.view({self.choice(others[0])!r})",
        ]

    @staticmethod
    def is_aligned(a):
        """Says whether any dtype's elements could start where an array's rows do."""
        base = a
        while base.base is not None:
            base = base.base
        offset = a.ctypes.data - base.ctypes.data
        return a.size and not any(n % 16 for n in (offset, base.nbytes, *a.strides[:-1]))

    def copy(self, x, a):
        axis = a.ndim and self.randrange(a.ndim)
        is_indexed = a.ndim and a.size
        return [
            f"{x}.copy({self.choice('CFAK')!r})",
            f"{x}.flatten()",
            f"{x}.astype({self.choice(['c16', '?', a.dtype.name])!r})",
            f"np.zeros_like({x})",
            f"np.where({self.mask(a.shape)}, {x}, {self.operand(a)})",
            a.ndim and f"{x} {self.choice('+*')} {self.operand(a)}",
            a.ndim and f"np.roll({x}, 1, {axis})",
            a.ndim and a.size < _MAX_SIZE and f"np.concatenate([{x}, {x}], {axis})",
            a.ndim and a.size < _MAX_SIZE and f"np.stack([{x}, {x}[::-1]], {axis})" * (a.ndim < 4),
            a.ndim and f"np.sort({x}, {axis}, 'stable')",
            a.ndim and f"np.cumsum({x} != 0, {axis})",
            a.ndim > 1 and f"({x} != 0).sum({axis})",
            is_indexed and f"np.take({x}, [0, -1], {axis})",
            is_indexed and f"np.delete({x}, {self.choice(['0', '[0, -1]', 'np.s_[::2]'])}, {axis})",
            is_indexed and f"{x}[{self.fancy(a)}]",
            is_indexed and f"{x}.flat[{self.span(a.size)}]",
        ]

    def write(self, x, a):
        key, axis = self.key(a), a.ndim and self.randrange(a.ndim)
        part, before = eval(f"a[{key}]"), ":, " * axis
        value, is_indexed = (
            self.operand(a[(*[0] * a.ndim, ...)] if a.size else a),
            a.ndim and a.size,
        )
        value = f"np.copy({value})" if value in self.live else value
        return [
            *[f"{x}[{key}] = {self.operand(part)}"] * 2,
            f"{x}[{key}] += {self.operand(part)}",
            f"{x} {self.choice('+*')}= {self.operand(a)}",
            f"np.add({self.operand(a)}, {x}, out={x})",
            f"np.multiply({x}, {self.operand(a)}, out={x}, where={self.mask(a.shape)})",
            a.flags.writeable and f"np.copyto({x}, {self.operand(a)}, where={self.mask(a.shape)})",
            f"{x}.fill({self.randint(0, 5)})",
            f"{x}.shape = {self.factors(a.size)}",
            f"del {x}",
            a.dtype.kind == "c" and f"{x}.imag = {x}.real",
            a.shape == a.shape[::-1] and f"{x} += {x}.T",
            a.ndim and f"{x}[{before}1:] {self.choice(['', '+'])}= {x}[{before}:-1]",
            a.ndim and f"{x}[{before}::-1] = {x}",
            a.ndim and f"{x}.sort({axis}, kind='stable')",
            a.ndim > 1
            and len(a) < 30
            and f"for row in {x}: row += {self.operand(a[:1].sum(0, a.dtype))}",
            is_indexed and f"{x}[{self.element(a)}] = {x}[{self.element(a)}]",
            is_indexed and f"{x}[{self.element(a)}] += True",
            is_indexed and f"{x}[{self.fancy(a)}] {self.choice(['', '+'])}= {value}",
            is_indexed and f"{x}.flat[{self.span(a.size)}] = [1, 0, 1]",
            is_indexed and f"{x}.flat[{self.randrange(a.size)}] = {x}[{self.element(a)}]",
            is_indexed and a.flags.writeable and f"np.add.at({x}, [0, -1, 0], {value})",
            is_indexed and f"{x}[{self.fancy(a)}] = {x}[{self.fancy(a)}].ravel()[-1:]",
            a.ndim == 2 and a.size and f"np.fill_diagonal({x}, {value})",
            is_indexed and f"{x}.put([{self.randrange(a.size)}, -1], {value})",
        ]

    def read(self, x, a):
        return [
            f"seen = {x}.tolist()" if a.size < 1000 else f"seen = numpy.array({x})",
            f"seen = numpy.array({x}[{self.key(a)}])",
            a.size and f"seen = [{x}[{self.element(a)}].item() for _ in range(2)]",
            a.size
            and f"seen = [{x}[i].item() for i in {[eval(self.element(a)) for _ in range(8)]}]",
            a.size and f"kept = {x}[{self.element(a)}]",
            a.size < 1000 and f"seen = [number.item() for number in {x}.flat]",
        ]
