"""LLVM's instructions for the ufuncs that a loop computes itself. They give NumPy's bits."""

from collections.abc import Sequence

from ndwire.ops.dtypes import Dtype

_BITWISE = {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
_INTEGER = {"add": "add", "subtract": "sub", "multiply": "mul", **_BITWISE}
_BINARY = {
    "f": {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
    # A sum of products may fuse these two, and so round once.
    | {"product": "fmul contract", "sum": "fadd contract"},
    "i": _INTEGER,
    "u": _INTEGER,
    "b": {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and", **_BITWISE}
    | {"logical_and": "and", "logical_or": "or", "logical_xor": "xor"},
}
_INTRINSICS = {
    "f": {
        "abs": "fabs",
        **{name: name for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    },
    "i": {"maximum": "smax", "minimum": "smin"},
    "u": {"maximum": "umax", "minimum": "umin"},
    "b": {},
}
_ORDER = {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"}
_OTHERS = {
    "f": ("negative", "maximum", "minimum", "isnan", "isinf", "isfinite", "signbit"),
    "i": ("negative", "abs", "invert"),
    "u": ("negative", "invert"),
    "b": ("invert", "logical_not"),
}


def is_inline(op: str, operand: Dtype) -> bool:
    """Says whether a node needs no call of NumPy's loop. `operand` is its first one's dtype."""
    tables = _BINARY[operand.kind], _INTRINSICS[operand.kind], _OTHERS[operand.kind], _ORDER
    return op in ("cast", "where", "equal", "not_equal") or any(op in table for table in tables)


def element(dtype: Dtype, in_memory: bool = False) -> str:
    """Names the type of one element."""
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" and not in_memory else f"i{8 * dtype.itemsize}"


class Code:
    """The text of a function's body, which grows an instruction at a time."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: set[str] = set()

    def __call__(self, instruction: str) -> str:
        """Adds an instruction, and returns the name of its result."""
        self.lines.append(f"{(name := f'%v{len(self.lines)}')} = {instruction}")
        return name

    def intrinsic(self, name: str, result: str, args: Sequence[tuple[str, str]]) -> str:
        """Calls a function of LLVM's own. Each argument is a type and a value."""
        self.declarations.add(f"declare {result} @llvm.{name}({', '.join(t for t, _ in args)})")
        return self(f"call {result} @llvm.{name}({', '.join(map(' '.join, args))})")

    def cast(self, x: str, source: Dtype, target: Dtype, lanes: int) -> str:
        """Converts a vector as `astype` does. A float never becomes an integer here."""
        old, new = (f"<{lanes} x {element(each)}>" for each in (source, target))
        if old == new:
            return x
        if target.kind == "b":
            return self(
                f"{'fcmp une' if source.kind == 'f' else 'icmp ne'} {old} {x}, zeroinitializer"
            )
        widens = source.kind == "b" or source.itemsize < target.itemsize
        if source.kind == "f":
            name = "fpext" if widens else "fptrunc"
        elif target.kind == "f":
            name = "sitofp" if source.kind == "i" else "uitofp"
        else:
            name = ("sext" if source.kind == "i" else "zext") if widens else "trunc"
        return self(f"{name} {old} {x} to {new}")

    def apply(self, op: str, dtype: Dtype, lanes: int, *args: str) -> str:
        """Applies an op to vectors of that dtype. The first operand of `where` is a mask."""
        kind, one = dtype.kind, element(dtype)
        vector, mask, x = f"<{lanes} x {one}>", f"<{lanes} x i1>", args[0]
        if op == "where":
            return self(f"select {mask} {x}, {vector} {args[1]}, {vector} {args[2]}")
        if name := _BINARY[kind].get(op):
            return self(f"{name} {vector} {x}, {args[1]}")
        if name := _INTRINSICS[kind].get(op):
            suffix = f"v{lanes}{'f' if kind == 'f' else 'i'}{8 * dtype.itemsize}"
            return self.intrinsic(f"{name}.{suffix}", vector, [(vector, each) for each in args])
        if op in _ORDER:
            test = {"f": "fcmp o", "i": "icmp s"}.get(kind, "icmp u") + _ORDER[op]
            return self(f"{test} {vector} {x}, {args[1]}")
        match op:
            case "equal":
                return self(f"{'fcmp oeq' if kind == 'f' else 'icmp eq'} {vector} {x}, {args[1]}")
            case "not_equal":
                return self(f"{'fcmp une' if kind == 'f' else 'icmp ne'} {vector} {x}, {args[1]}")
            case "negative":
                return self(
                    f"fneg {vector} {x}" if kind == "f" else f"sub {vector} zeroinitializer, {x}"
                )
            case "abs":
                return self.apply(
                    "maximum", dtype, lanes, x, self.apply("negative", dtype, lanes, x)
                )
            case "invert" | "logical_not":
                return self(f"xor {vector} {x}, splat ({one} -1)")
            case "isnan":
                return self(f"fcmp uno {vector} {x}, {x}")
            case "isinf" | "isfinite":
                size, test = self.apply("abs", dtype, lanes, x), "oeq" if op == "isinf" else "olt"
                return self(f"fcmp {test} {vector} {size}, splat ({one} 0x7FF0000000000000)")
            case "signbit":
                bits = f"<{lanes} x i{8 * dtype.itemsize}>"
                return self(
                    f"icmp slt {bits} {self(f'bitcast {vector} {x} to {bits}')}, zeroinitializer"
                )
        # A float's maximum or minimum. The first choice is one instruction, and keeps a second NaN.
        wins = self.apply("greater" if op == "maximum" else "less", dtype, lanes, *args)
        best = self.apply("where", dtype, lanes, wins, *args)
        return self.apply("where", dtype, lanes, self.apply("isnan", dtype, lanes, x), x, best)
