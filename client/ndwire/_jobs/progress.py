"""A job's progress bar, on stderr."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from ndwire.v1 import job_pb2
from ndwire.wire.jobs import state_name


@contextmanager
def progress_bar(
    is_shown: bool, total: int | None = None
) -> Iterator[Callable[[job_pb2.Job], None]]:
    """Shows a progress bar during a `with` block, and gives the function that updates it.

    `total` is how many items a submission will send, if that is known.
    """
    if not is_shown:
        yield lambda job: None
        return
    # rich takes a while to import, and most programs never show a bar.
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    with Progress(
        *columns,
        TextColumn("{task.fields[note]}"),
        console=Console(stderr=True),
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("", total=total, note="")

        def update(job: job_pb2.Job) -> None:
            state = state_name(job.state).replace("_", " ")
            if job.state == job_pb2.JOB_STATE_SUBMITTING:
                bar.update(task, description=state, completed=job.items)
                return
            notes = [f"{job.failed:,} failed"] * bool(job.failed)
            notes += [f"{timedelta(seconds=round(job.seconds_left))} left"] * bool(job.seconds_left)
            done = job.succeeded + job.failed
            bar.update(
                task, description=state, completed=done, total=job.items, note=", ".join(notes)
            )

        yield update
