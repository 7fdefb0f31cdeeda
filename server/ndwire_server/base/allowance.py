"""What the work of preparing a function may use, which no plan declares ahead."""

from contextlib import AbstractContextManager, nullcontext


class Allowance:
    """Processor time and memory that are granted as work goes along. This one has no bounds."""

    def checkpoint(self) -> None:
        """Gives way to other work if asked to. Raises if this work is no longer wanted."""

    def spend(self, nbytes: int) -> None:
        """Counts bytes that are about to be used, or raises if they are not free."""

    def paused(self) -> AbstractContextManager[None]:
        """Stands aside for a block that may wait for other work."""
        return nullcontext()
