"""`ndwire admin`."""

from typing import Annotated

import typer

from ndwire.cli import usage
from ndwire.cli.backups import backup
from ndwire.cli.connecting import Connect, with_connection
from ndwire.cli.job import States, print_jobs
from ndwire.cli.options import AsJson, group
from ndwire.cli.tables import print_json

app = group("See, end and back up what anybody holds, with an admin token.")
app.command()(backup)

Id = Annotated[str, typer.Argument(metavar="ID", help="From `ndwire admin usage`.")]


for command in (usage.usage, usage.disk, usage.delete):
    app.command()(command)


@app.command("jobs")
@with_connection
def list_jobs(
    connect: Connect,
    state: States = None,
    search: Annotated[
        str, typer.Option(metavar="TEXT", help="Only jobs with this in their name, or this id.")
    ] = "",
    tenant: Annotated[str | None, typer.Option(help="Only this tenant's jobs.")] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only the newest N that fit.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List every tenant's jobs, newest first."""
    with connect() as client:
        jobs = client.admin.jobs(state, search=search, tenant=tenant, limit=limit)
    if as_json:
        print_json(jobs)
    else:
        print_jobs(jobs, with_tenants=True)


@app.command()
@with_connection
def end_session(connect: Connect, session_id: Id) -> None:
    """Stop a session, and free its tensors."""
    with connect() as client:
        client.admin.end_session(session_id)


@app.command()
@with_connection
def end_job(
    connect: Connect,
    job_id: Id,
    delete: Annotated[bool, typer.Option("--delete", help="Remove its results too.")] = False,
) -> None:
    """Cancel a job."""
    with connect() as client:
        client.admin.end_job(job_id, delete=delete)
