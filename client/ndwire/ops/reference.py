"""An op's record as a page of the manual."""

from ndwire.ops.record import Op


def reference(op: Op) -> str:
    rows = [
        (port.name, "optional input" if port.optional else "input", port.doc) for port in op.inputs
    ]
    rows += [(each.name, f"{each.type} attribute", each.doc) for each in op.attributes]
    rows += [(port.name, "output", port.doc) for port in op.outputs]
    table = "\n".join(f"| `{name}` | {role} | {doc} |" for name, role, doc in rows)
    return (
        f"## {op.name}\n\n{op.summary}\n\n`{op.signature}`\n\n"
        f"| Name | Role | Meaning |\n|---|---|---|\n{table}\n\n{op.doc}\n"
    )
