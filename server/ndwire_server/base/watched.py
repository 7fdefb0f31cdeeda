"""Notices when the operator has changed a file that a running server reads."""

from pathlib import Path


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class WatchedFiles:
    """Detects changes to files by polling their metadata."""

    def __init__(self, *paths: Path) -> None:
        self._paths = paths
        self._seen = self._reported = list(map(_stamp, paths))

    def have_changed(self) -> bool:
        """True once for each change, at the first call that finds it has stopped changing."""
        before, self._seen = self._seen, list(map(_stamp, self._paths))
        if self._seen != before or self._seen == self._reported:
            return False
        self._reported = self._seen
        return True
