"""Renders the SDK's docstrings and signatures as Markdown, for `write_reference.py`.

A docstring is paragraphs of Markdown. An `Args:` section has an indented `name: text` for each
argument, and an `Example:` section has indented code, which the tests run.

Docstrings and the types of fields are read from the source. At run time attributes have no
docstrings, dataclasses invent their own, and types print differently in each version of Python.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import ModuleType
from typing import Any, NamedTuple

import ndwire
import ndwire.array_api as xp
from ndwire import aio
from ndwire._admin import Admin
from ndwire._functions.functions import Functions
from ndwire._jobs.jobs import Jobs
from ndwire._store.files import MountedFiles
from ndwire._store.tensors import Tensors

INTRO = """\
# Python API

This is every public name of the SDK. For an introduction, start with [the SDK](sdk.md).
`ndwire.__version__` is the release's version. The examples assume a running server, and this:

```python
import asyncio
import tempfile

import numpy as np
import ndwire

client = ndwire.connect()
```
"""

ARRAY_API_INTRO = """\
`import ndwire.array_api as xp` gives these names. The
[array API standard](https://data-apis.org/array-api/{}/) documents them, and
[the array API](array-api.md) covers our additions and differences.
"""

PUBLIC: dict[str, Any] = {
    **{name: getattr(ndwire, name) for name in ndwire.__all__},
    **{f"aio.{name}": getattr(aio, name) for name in aio.__all__},
    # Programs reach these through a client's attributes, and never import them.
    "Tensors": Tensors,
    "MountedFiles": MountedFiles,
    "Functions": Functions,
    "Jobs": Jobs,
    "Admin": Admin,
    "aio.Client.tensors": aio._Tensors,
    "aio.Client.files": aio._Files,
    "aio.Client.functions": aio._Functions,
    "aio.Client.jobs": aio._Jobs,
}
SECTIONS = {
    "Clients": ["connect", "local", "TLS", "Client"],
    "Remote arrays": ["RemoteArray", "op"],
    "NumPy programs": ["strict", "FallbackWarning"],
    "Programs and gradients": ["program", "grad", "value_and_grad", "stop_gradient"],
    "Batches and Jacobians": ["vmap", "jvp", "vjp", "jacobian", "hessian"],
    "Loops and branches": ["fori_loop", "while_loop", "scan", "cond"],
    "Named tensors": ["Tensors", "TensorInfo"],
    "Files": ["MountedFiles", "FileInfo", "MountInfo"],
    "Published functions": ["Functions", "Function", "FunctionInfo", "PortInfo"],
    "Batch jobs": ["Jobs", "Item", "Files", "Job", "JobInfo", "ItemResult"],
    "Profiles": ["profile", "Profile", "ProfileRow"],
    "Tracing": ["request_context"],
    "Server information": [
        "ServerInfo",
        "WorkerInfo",
        "Stats",
        "Admin",
        "Usage",
        "SessionUsage",
        "UsageTotals",
        "DailyUsage",
        "Quota",
        "DiskPage",
        "DiskItem",
    ],
    "Backups": ["BackupInfo", "Damage"],
    "asyncio": [
        "aio.connect",
        "aio.Client",
        "aio.Client.tensors",
        "aio.Client.files",
        "aio.Client.functions",
        "aio.Function",
        "aio.Client.jobs",
        "aio.Job",
    ],
    "Exceptions": ["Error"],
}
# Programs construct these classes, and are handed objects of the others.
CONSTRUCTED = (ndwire.TLS, ndwire.Item, ndwire.Files)

_SECTION = re.compile(r"^(Args|Example):\n((?:\n*    .*)+)", re.MULTILINE)


class Member(NamedTuple):
    """A public method, property or attribute of a class."""

    name: str
    usage: str
    """A method's signature, a field's name and type, or else just the name."""
    doc: str


def _require(doc: str | None, name: str) -> str:
    if not doc:
        raise ValueError(f"the public name {name} has no docstring")
    return inspect.cleandoc(doc)


def _signature(name: str, function: Any) -> str:
    """Formats a call as NumPy's reference does: with defaults, but without types or `self`."""
    given = list(inspect.signature(function).parameters.values())
    bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return f"{'await ' * inspect.iscoroutinefunction(function)}{name}{inspect.Signature(bare)}"


def _class_source(kind: type) -> ast.ClassDef:
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    assert isinstance(node, ast.ClassDef)
    return node


def _declarations(body: list[ast.stmt]) -> Iterator[tuple[str, str, str | None]]:
    """Yields the name, type and docstring of all that a class or its `__init__` defines."""
    for node, following in pairwise([*body, ast.Pass()]):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name, "", ast.get_docstring(node)
            if node.name == "__init__":
                yield from _declarations(node.body)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            # An attribute's docstring is the string that follows its assignment.
            doc = ast.get_docstring(ast.Module([following], []))
            kind = ast.unparse(node.annotation) if isinstance(node, ast.AnnAssign) else ""
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for each in target.elts if isinstance(target, ast.Tuple) else [target]:
                    yield ast.unparse(each).removeprefix("self."), kind, doc


def members(kind: type) -> list[Member]:
    """Lists a class's public members in source order. Raises if one has no docstring."""
    package = kind.__module__.partition(".")[0]
    bases = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == package]
    # The last of several overloads has the docstring.
    declared = {
        name: (annotation, doc)
        for base in bases
        for name, annotation, doc in _declarations(_class_source(base).body)
        if not name.startswith("_")
    }
    found = []
    for name, (annotation, doc) in declared.items():
        value = inspect.getattr_static(kind, name, None)
        usage = f"{name}: {annotation}" if annotation else name
        if inspect.isfunction(value):
            usage = _signature(name, value)
            doc = doc if value.__name__ == name else f"Another name for `{value.__name__}`."
        found.append(Member(name=name, usage=usage, doc=_require(doc, f"{kind.__name__}.{name}")))
    return found


def _markdown(doc: str) -> str:
    """Turns a docstring's `Args:` into a list, and its `Example:` into a block of code."""

    def convert(section: re.Match[str]) -> str:
        body = textwrap.dedent(section[2])
        if section[1] == "Example":
            return f"```python\n{body}\n```"
        return re.sub(r"^(\w+):", r"- `\1`:", body, flags=re.MULTILINE).replace("\n    ", "\n  ")

    return _SECTION.sub(convert, doc)


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    def line(cells: tuple[str, ...]) -> str:
        return "| " + " | ".join(" ".join(c.split()).replace("|", r"\|") for c in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def _entry(name: str, value: Any) -> Iterator[str]:
    """Yields the blocks for a function, or for a class and its members."""
    is_class = isinstance(value, type)
    yield f"### {name}"
    if not is_class or value in CONSTRUCTED:
        yield f"`{_signature(f'ndwire.{name}', value)}`"
    doc = ast.get_docstring(_class_source(value)) if is_class else value.__doc__
    yield _markdown(_require(doc, name))
    found = members(value) if is_class else []
    # A member with arguments to explain or an example gets a heading. The rest share a table.
    if rows := [(f"`{each.usage}`", each.doc) for each in found if not _SECTION.search(each.doc)]:
        yield _table(("Member", "Description"), rows)
    for each in found:
        if _SECTION.search(each.doc):
            yield from (f"#### {name}.{each.name}", f"`{each.usage}`", _markdown(each.doc))


def _exceptions(kinds: dict[str, type]) -> str:
    rows = [
        (
            f"`{name}`",
            ", ".join(f"`{base.__name__}`" for base in kind.__bases__),
            _require(kind.__doc__, name),
        )
        for name, kind in kinds.items()
    ]
    return _table(("Exception", "Derives from", "Meaning"), rows)


def _namespace(module: ModuleType) -> Iterator[tuple[str, ...]]:
    """Yields a row of a module's names, and then one for each of its submodules."""
    values = {name: getattr(module, name) for name in sorted(module.__all__)}
    for name, value in values.items():
        if inspect.isfunction(value):
            _require(value.__doc__, f"{module.__name__}.{name}")
    names = [name for name, value in values.items() if not isinstance(value, ModuleType)]
    yield f"`{module.__name__.replace(xp.__name__, 'xp')}`", ", ".join(f"`{n}`" for n in names)
    for value in values.values():
        if isinstance(value, ModuleType):
            yield from _namespace(value)


def _link(heading: str) -> str:
    return f"[{heading}](#{heading.lower().replace('.', '').replace(' ', '-')})"


def api_reference() -> str:
    """Returns the page. Raises if a public name has no docstring, or is in no section."""
    exceptions = {
        name: value
        for name, value in PUBLIC.items()
        if isinstance(value, type) and issubclass(value, ndwire.Error) and value is not ndwire.Error
    }
    placed = {"__version__", "aio", *exceptions}.union(*SECTIONS.values())
    if missing := sorted(PUBLIC.keys() - placed):
        raise ValueError(f"add {', '.join(missing)} to SECTIONS in scripts/api_reference.py")
    contents = [(_link(title), ", ".join(map(_link, names))) for title, names in SECTIONS.items()]
    contents.append((_link("The array namespace"), "`ndwire.array_api`"))
    blocks = [INTRO.strip(), _table(("Section", "Names"), contents)]
    for title, names in SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names:
            blocks += _entry(name, PUBLIC[name])
            if PUBLIC[name] is ndwire.Error:
                blocks += ["[Errors](errors.md) lists every reason.", _exceptions(exceptions)]
    blocks += [
        "## The array namespace",
        ARRAY_API_INTRO.format(xp.__array_api_version__).strip(),
        _table(("Module", "Names"), _namespace(xp)),
    ]
    return "\n\n".join(blocks) + "\n"
