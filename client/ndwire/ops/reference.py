"""Formats an op's record as an entry of the manual."""

from ndwire.ops.attributes import Attribute
from ndwire.ops.record import OUT, Input, Op


def _input(port: Input) -> tuple[str, str, str]:
    role = "inputs" if port.variadic else "optional input" if port.optional else "input"
    return port.name, role + ", with a gradient" * port.differentiable, port.doc


def _attribute(each: Attribute) -> tuple[str, str, str]:
    choices = f" One of {', '.join(each.choices)}." if each.choices else ""
    return each.name, f"{'required ' * each.required}{each.type} attribute", each.doc + choices


def reference(op: Op) -> str:
    """Writes an op's entry in Markdown: its summary, signature, arguments and notes."""
    rows = [*map(_input, op.inputs), *map(_attribute, op.attributes)]
    rows += [(port.name, "output", port.doc) for port in op.outputs if op.outputs is not OUT]
    table = "".join(f"\n| `{name}` | {role} | {doc} |" for name, role, doc in rows)
    parts = (
        f"## {op.name}",
        op.summary,
        f"`{op.signature}`",
        f"| Name | Role | Meaning |\n|---|---|---|{table}",
        op.doc,
        "It runs only on the CPU." * op.cpu_only,
    )
    return "\n\n".join(filter(None, parts)) + "\n"
