"""Prints, as JSON, all that a program can rely on in whichever ndwire is on the import path.

Each entry, such as a function, a command or an op, has a list of what it offers and a list of what
it requires. A later release may add to the first and take from the second.
"""

import asyncio
import dataclasses
import inspect
import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from types import ModuleType
from typing import Literal, get_args, get_origin

import numpy as np
import typer.main
from layouts import import_servers
from prometheus_client.parser import text_string_to_metric_families

import ndwire
import ndwire.array_api as xp
from ndwire.cli import app
from ndwire.errors import REASONS
from ndwire.v1 import catalogue_pb2

OFFERS, REQUIRES = defaultdict(set), defaultdict(set)


def add_signature(entry, function, is_special=False):
    """Python passes a special method's positional arguments, so their names are not public."""
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            OFFERS[entry].add(f"any {each.kind.description} arguments")
            continue
        is_named = each.kind is each.KEYWORD_ONLY or not (
            is_special or each.kind is each.POSITIONAL_ONLY
        )
        argument = f"argument {each.name if is_named else index}"
        OFFERS[entry].add(argument)
        if each.kind is not each.KEYWORD_ONLY:
            OFFERS[entry].add(f"{argument} in position {index}")
        if each.default is each.empty:
            REQUIRES[entry].add(argument)
        else:
            OFFERS[entry].add(f"{argument} defaults to {each.default!r}")


def add_members(entry, instance):
    """Takes a class, or an object of one whose constructor is private."""
    kind = instance if isinstance(instance, type) else type(instance)
    fields = (
        [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    for name in {*dir(instance), *fields}:
        member = inspect.getattr_static(instance, name, None)
        is_special = name.startswith("__") and name not in ("__init__", "__new__")
        if not name.startswith("_"):
            OFFERS[entry].add(f"member {name}")
        if inspect.isfunction(member) and (is_special or not name.startswith("_")):
            is_awaited = inspect.iscoroutinefunction(member)
            OFFERS[f"{entry}.{name}"].add("a coroutine" if is_awaited else "a method")
            add_signature(f"{entry}.{name}", getattr(kind, name), is_special)
    for index, name in enumerate(getattr(kind, "_fields", ())):
        OFFERS[entry].add(f"member {name} in position {index}")


def add_module(module):
    for name in module.__all__:
        entry, value = f"{module.__name__}.{name}", getattr(module, name)
        OFFERS[module.__name__].add(f"name {name}")
        if isinstance(value, ModuleType):
            add_module(value)
        elif isinstance(value, type) and value.__module__.startswith("ndwire"):
            add_members(entry, value)
            if issubclass(value, ndwire.Error):
                OFFERS[entry].update(f"base {base.__name__}" for base in value.__mro__)
                OFFERS[entry].add(f"code {value.code}")
            elif name in ("TLS", "Item"):
                # Programs make these, and only read the other records.
                add_signature(entry, value)
        elif callable(value) and not isinstance(value, type):
            add_signature(entry, value)


def add_objects(server):
    """Those that a program is handed, and the attributes that their classes do not show."""
    client = server.client
    job = client.jobs.submit("negative", [np.ones(2)]).wait(progress=False)
    objects = {
        "a client": client,
        "client.tensors": client.tensors,
        "client.jobs": client.jobs,
        "client.admin": client.admin,
        "a job": job,
        "a device": client.put(np.ones(2)).device,
        "the namespace's info": xp.__array_namespace_info__(),
    }

    async def add_asynchronous():
        async with ndwire.aio.connect(server.address) as client:
            objects["an asyncio client's tensors"] = client.tensors
            objects["an asyncio client's jobs"] = client.jobs
            objects["an asyncio job"] = await client.jobs.get(job.id)

    asyncio.run(add_asynchronous())
    for entry, each in objects.items():
        add_members(entry, each)
    OFFERS["client.info().limits"].update(client.info().limits)


def add_command(entry, command):
    OFFERS[entry].add("a command")
    for name, each in getattr(command, "commands", {}).items():
        add_command(f"{entry} {name}", each)
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        if each.hidden:
            continue
        names = [f"argument {arguments.index(each)}"] if each in arguments else each.opts
        for name in (*names, *each.secondary_opts):
            OFFERS[entry].add(f"{name} {'alone' if getattr(each, 'is_flag', False) else 'VALUE'}")
            if get_origin(annotation := each.type_descriptor.annotation) is Literal:
                OFFERS[entry].update(f"{name} {choice}" for choice in get_args(annotation))
            if each.multiple or each.nargs == -1:
                OFFERS[entry].add(f"{name} repeated")
            if each.envvar:
                OFFERS[entry].add(f"{name} from {each.envvar}")
            if each.required:
                REQUIRES[entry].add(name)


def add_op(op):
    entry = f"op {op.name}"
    for index, each in enumerate(op.inputs):
        OFFERS[entry].add(f"input {each.name} in position {index}")
        traits = (trait for trait in ("differentiable", "variadic") if getattr(each, trait))
        OFFERS[entry].update(f"input {each.name} is {trait}" for trait in traits)
        if not each.optional:
            REQUIRES[entry].add(f"input {each.name}")
    for each in op.attributes:
        attribute = f"attribute {each.name}"
        OFFERS[entry].add(f"{attribute} of {catalogue_pb2.AttributeType.Name(each.type)}")
        OFFERS[entry].update(f"{attribute} may be {choice}" for choice in each.choices)
        if each.required:
            REQUIRES[entry].add(attribute)
        else:
            OFFERS[entry].add(f"{attribute} defaults to {str(each.default_value).split()}")
    # One more output would change what a call returns.
    OFFERS[entry].add(f"outputs {[each.name for each in op.outputs]}")


def add_http(server):
    for path in ("/", "/metrics", "/healthz"):
        OFFERS[f"route {path}"].add(f"status {server.get(path)[0]}")
    for family in text_string_to_metric_families(server.get("/metrics")[1]):
        OFFERS[f"metric {family.name}"].add(f"type {family.type}")
        for sample in family.samples:
            OFFERS[f"metric {family.name}"].add(f"{sample.name} by {sorted(sample.labels)}")


def main():
    add_module(ndwire)
    add_module(xp)
    add_command("command ndwire", typer.main.get_command(app))
    for reason, (kind, _) in REASONS.items():
        OFFERS[f"reason {reason}"].add(f"raises {kind.__name__}")
    servers = import_servers()
    with tempfile.TemporaryDirectory() as folder, servers.Server(Path(folder)) as server:
        add_objects(server)
        server.client.call("negative", 1.0)
        for op in server.raw.stub.ListOps(catalogue_pb2.ListOpsRequest()).ops:
            add_op(op)
        add_http(server)
    entries = {
        entry: {"offers": sorted(OFFERS[entry]), "requires": sorted(REQUIRES[entry])}
        for entry in sorted({*OFFERS, *REQUIRES})
    }
    json.dump({"source": ndwire.__file__, "entries": entries}, sys.stdout, indent=1)


if __name__ == "__main__":
    main()
