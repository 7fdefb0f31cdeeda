"""`ndwire job`."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

import ndwire
from ndwire._jobs.published import find_function
from ndwire.cli.call import Device, OutputNames, split_names
from ndwire.cli.connecting import Connect, with_connection
from ndwire.cli.inputs import is_file, read_input, split_file
from ndwire.cli.items import files_by_key, read_items
from ndwire.cli.job_results import check_destination, print_results, write_results
from ndwire.cli.literals import read_attribute
from ndwire.cli.options import AsJson, group, parse_timeout
from ndwire.cli.tables import local_time, print_json, print_table
from ndwire.errors import InvalidArgument, printable, quote
from ndwire.ops import find_op

app = group("Run an op or a published function over many tensors, durably.")

JobId = Annotated[str, typer.Argument(metavar="ID", help="A job's id.")]
States = Annotated[list[str] | None, typer.Option(help="Only jobs in this state. It may repeat.")]
Wait = Annotated[bool, typer.Option("--wait", help="Wait for the job, with a progress bar.")]


def print_jobs(jobs: Iterable[ndwire.JobInfo], with_tenants: bool = False) -> None:
    def row(job: ndwire.JobInfo) -> tuple[object, ...]:
        left = timedelta(seconds=round(job.seconds_left)) if job.seconds_left else ""
        done = f"{job.succeeded + job.failed}/{job.items}"
        whose = [job.tenant] * with_tenants
        return job.id, *whose, job.state, done, job.failed, left, local_time(job.created), job.name

    header = "id", *["tenant"] * with_tenants, "state", "done", "failed", "left", "created", "name"
    print_table(header, map(row, jobs))


def _print_job(job: ndwire.JobInfo, as_json: bool) -> None:
    if as_json:
        print_json(job)
        return
    print_jobs([job])
    if job.output:
        print(f"Its results go to {printable(job.output)}")
    if job.obstacle:
        print(f"It is held up: {job.obstacle}")


def _exit_if_failed(job: ndwire.JobInfo) -> None:
    """Exits with status 1 if items failed, or if the job was cancelled or is held up."""
    if job.failed or job.state == "cancelled" or job.obstacle:
        raise typer.Exit(1)


def _follow(job: ndwire.Job, wait: bool, as_json: bool) -> None:
    """Prints a new job's id, and waits for it if that was asked for."""
    if not as_json:
        print(job.id, flush=True)
    if wait:
        job.wait()
    if as_json:
        print_json(job.info)
    if wait:
        _exit_if_failed(job.info)


def _parse(
    op: str, input_names: Sequence[str], arguments: list[str], on_server: bool
) -> tuple[list[str], dict[str, Any], dict[str, Any]]:
    """Sorts `submit`'s arguments into files, attributes and shared inputs."""
    paths, attrs, shared = [], dict[str, Any](), dict[str, Any]()
    for text in arguments:
        name, equals, value = text.partition("=")
        if not (equals and (name.isidentifier() or name in input_names)) or (
            not on_server and is_file(text)
        ):
            paths.append(text)
        elif name in attrs or name in shared:
            raise InvalidArgument(f"{op}: {name} is given twice")
        elif name in input_names:
            shared[name] = value[1:] if value.startswith("@") else read_input(value)
        else:
            attrs[name] = read_attribute(value)
    if not paths:
        raise InvalidArgument("name at least one file or folder of tensors")
    return paths, attrs, shared


def _local_path(text: str) -> Path:
    path, tensor = split_file(text)
    if tensor is not None:
        raise InvalidArgument(f"give {str(path)!r} alone, with --match {quote(tensor)}")
    return path


@app.command()
@with_connection
def submit(
    connect: Connect,
    op: Annotated[
        str, typer.Argument(metavar="OP", help="An op from `ndwire ops`, or a published function.")
    ],
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help=".npy, .npz, .safetensors and Zarr files, shard indexes and folders. "
            "NAME=VALUE gives an attribute, or an input for every item: a file, numbers, or @ and "
            "a stored tensor's name.",
        ),
    ],
    match: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Only tensors whose name or key fits. It may repeat."),
    ] = None,
    ndim: Annotated[int | None, typer.Option(min=0, help="Only items with this many axes.")] = None,
    split: Annotated[
        bool, typer.Option("--split", help="Make an item of each index of the first axis.")
    ] = False,
    block_rows: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Make an item of each block of N rows.")
    ] = None,
    on_server: Annotated[
        bool,
        typer.Option("--on-server", help="Each FILE is a glob in the server's mounts. Quote it."),
    ] = False,
    outputs: OutputNames = None,
    output: Annotated[
        str | None,
        typer.Option(metavar="MOUNT/FOLDER", help="Have the server write the results there."),
    ] = None,
    is_function: Annotated[
        bool, typer.Option("--function", help="OP is a published function, not the op so named.")
    ] = False,
    name: Annotated[str, typer.Option(help="A name for the job.")] = "",
    priority: Annotated[int, typer.Option(help="Higher goes first.")] = 0,
    device: Device = None,
    request_id: Annotated[
        str | None, typer.Option(help="Submitting again with it resumes, or gives the same job.")
    ] = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Make a job with an item for each tensor, and print its id."""
    names = split_names(outputs) or None
    if split and block_rows:
        raise InvalidArgument("choose --split or --block-rows, not both")
    with connect() as client:
        function = (
            client.functions.get(op) if is_function else find_function(client._connection, op)
        )
        if function:
            input_names: Sequence[str] = [port.name for port in function.info.inputs]
        else:
            input_names = find_op(op).taking(len(arguments) + 1).input_names
        paths, attrs, shared = _parse(op, input_names, arguments, on_server)
        items: ndwire.Files | Iterator[ndwire.Item]
        if on_server:
            items = ndwire.Files(paths, match=match, ndim=ndim, split=split, block_rows=block_rows)
        else:
            files = files_by_key(list(map(_local_path, paths)))
            items = read_items(files, match or (), ndim, split, block_rows or 0)
        job = client.jobs.submit(
            function or op,
            items,
            attrs=attrs,
            outputs=names[0] if names and len(names) == 1 else names,
            shared=shared,
            output=output,
            name=name,
            priority=priority,
            device=device,
            request_id=request_id,
            progress=sys.stderr.isatty(),
        )
        _follow(job, wait, as_json)


@app.command()
@with_connection
def retry(connect: Connect, job_id: JobId, wait: Wait = False, as_json: AsJson = False) -> None:
    """Make a new job of the items that failed, and print its id."""
    with connect() as client:
        _follow(client.jobs.get(job_id).retry(), wait, as_json)


@app.command("list")
@with_connection
def list_jobs(connect: Connect, state: States = None, as_json: AsJson = False) -> None:
    """List your jobs, newest first."""
    with connect() as client:
        jobs = [job.info for job in client.jobs.list(state)]
    (print_json if as_json else print_jobs)(jobs)


@app.command()
@with_connection
def status(connect: Connect, job_id: JobId, as_json: AsJson = False) -> None:
    """Show a job's progress."""
    with connect() as client:
        info = client.jobs.get(job_id).info
    _print_job(info, as_json)
    _exit_if_failed(info)


@app.command()
@with_connection
def wait(
    connect: Connect,
    job_id: JobId,
    timeout: Annotated[
        float | None,
        typer.Option(
            parser=parse_timeout,
            metavar="TIME",
            help="Give up after this, in seconds or such as 5m.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Wait for a job to end, also through a restart of the server."""
    with connect() as client:
        # With no timeout, a wrong address would be waited for for ever.
        job = client.jobs._reference(job_id) if timeout else client.jobs.get(job_id)
        info = job.wait(timeout).info
    _print_job(info, as_json)
    _exit_if_failed(info)


@app.command()
@with_connection
def results(
    connect: Connect,
    job_id: JobId,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write a .npz, .safetensors or .jsonl file."),
    ] = None,
    start: Annotated[int, typer.Option(min=0, help="The index of the first item.")] = 0,
    only_failed: Annotated[
        bool, typer.Option("--failed", help="Only the items that failed.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines, for scripts.")] = False,
) -> None:
    """Print or write a job's results, in item order. It follows a job that is running."""
    if output:
        check_destination(output)
    failed = 0
    with connect() as client:
        job = client.jobs.get(job_id)

        def items() -> Iterator[ndwire.ItemResult]:
            nonlocal failed
            for item in job.results(start, failed=only_failed):
                failed += item.error is not None
                yield item

        if output:
            write_results(items(), output)
        else:
            print_results(items(), as_json, is_final=job.info.finished is not None)
    if job.info.state == "cancelled":
        sys.exit("ndwire: the job was cancelled, so some items have no result")
    if failed:
        sys.exit(f"ndwire: {failed} of the items failed")


@app.command()
@with_connection
def cancel(connect: Connect, job_id: JobId, as_json: AsJson = False) -> None:
    """Stop a job, and keep the results that it has."""
    with connect() as client:
        _print_job(client.jobs.get(job_id).cancel().info, as_json)


@app.command()
@with_connection
def delete(
    connect: Connect,
    job_id: JobId,
) -> None:
    """Stop a job, and remove it with its results."""
    with connect() as client:
        client.jobs.get(job_id).delete()
