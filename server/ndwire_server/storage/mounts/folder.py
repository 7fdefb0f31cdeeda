"""A folder of this machine as a store, which no path and no link leads out of.

Every file is reached from the root, one name at a time, and the system is told to follow no link.
A path that has links is first resolved to one that has none. So a link that is swapped in after
that check makes the walk fail, and cannot redirect it.
"""

import errno
import os
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from ndwire._formats.paths import Child, LocalFile
from ndwire._syncing import sync_descriptor
from ndwire_server.storage.mounts.store import LeadsOut, Names, StoreDown

Result = TypeVar("Result")

IS_SUPPORTED = os.stat in os.supports_dir_fd
# With O_NOFOLLOW, systems differ in which of these a link gives.
_MAY_BE_LINK = (errno.ELOOP, errno.ENOTDIR, errno.EMLINK)


@contextmanager
def _opened(name: str | Path, flags: int, folder: int | None) -> Iterator[int]:
    descriptor = os.open(name, flags | os.O_NOFOLLOW, 0o666, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


class FolderStore:
    is_remote = False

    def __init__(self, root: Path) -> None:
        self.root = Path(os.path.realpath(root))
        # O_PATH needs no right to list a folder.
        self._passing = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW

    def check(self) -> None:
        os.close(os.open(self.root, os.O_RDONLY | os.O_DIRECTORY))

    def is_folder(self, names: Names) -> bool:
        try:
            return stat.S_ISDIR(self._at(names, _status).st_mode)
        except StoreDown:
            raise
        except OSError:
            return False

    def children(self, names: Names) -> list[Child]:
        return [
            Child(name, self.is_folder((*names, name)) if is_link else is_folder, is_link)
            for name, is_folder, is_link in self._at(names, _scan)
        ]

    def open(self, names: Names) -> LocalFile:
        return self._at(names, _open_file)

    def write(self, names: Names, pieces: Iterable[memoryview], replace: bool) -> None:
        with self._folder(self._without_links(names[:-1]), create=True) as folder:
            _write_file(folder, names[-1], pieces, replace)
            _sync_folder(folder)

    def delete(self, names: Names) -> None:
        with self._folder(self._without_links(names[:-1])) as folder:
            os.unlink(names[-1], dir_fd=folder)
            _sync_folder(folder)

    def close(self) -> None:
        pass

    def _at(self, names: Names, act: Callable[[int, str], Result]) -> Result:
        """Calls `act` with the folder that a path ends in, and the name there, which is no link."""

        def attempt(names: Names) -> Result:
            with self._folder(names[:-1]) as folder:
                return act(folder, names[-1] if names else ".")

        try:
            return attempt(names)
        except OSError as cause:
            if cause.errno not in _MAY_BE_LINK:
                raise
        return attempt(self._without_links(names))

    def _without_links(self, names: Names) -> Names:
        real = Path(os.path.realpath(self.root.joinpath(*names)))
        if not real.is_relative_to(self.root):
            raise LeadsOut
        return real.parts[len(self.root.parts) :]

    @contextmanager
    def _folder(self, names: Names, create: bool = False) -> Iterator[int]:
        try:
            folder = os.open(self.root, self._passing)
        except OSError as cause:
            raise StoreDown(f"its folder cannot be opened: {cause.strerror}") from None
        try:
            for name in names:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=folder)
                        _sync_folder(folder)
                outer, folder = folder, os.open(name, self._passing, dir_fd=folder)
                os.close(outer)
            yield folder
        finally:
            os.close(folder)


def _status(folder: int, name: str) -> os.stat_result:
    status = os.stat(name, dir_fd=folder, follow_symlinks=False)
    if stat.S_ISLNK(status.st_mode):
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
    return status


def _scan(folder: int, name: str) -> list[Child]:
    with _opened(name, os.O_RDONLY | os.O_DIRECTORY, folder) as inner, os.scandir(inner) as found:
        return [Child(x.name, x.is_dir(follow_symlinks=False), x.is_symlink()) for x in found]


def _open_file(folder: int, name: str) -> LocalFile:
    # Merely opening a device may have effects. `LocalFile` checks again, in case of a swap.
    mode = _status(folder, name).st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise OSError("it is no regular file")
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | os.O_NOFOLLOW
    return LocalFile(os.open(name, flags, dir_fd=folder))


def _sync_folder(passing: int) -> None:
    with _opened(".", os.O_RDONLY, passing) as folder:
        sync_descriptor(folder)


def _write_file(folder: int, name: str, pieces: Iterable[memoryview], replace: bool) -> None:
    """Writes a draft, and gives it its name once it is on the disk."""
    draft = f".ndwire-{secrets.token_hex(8)}.draft"
    try:
        descriptor, source = _create(folder, draft)
        with os.fdopen(descriptor, "wb") as file:
            file.writelines(pieces)
            file.flush()
            sync_descriptor(descriptor)
            if replace and source == draft:
                os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
                return
            try:
                os.link(source, name, src_dir_fd=folder, dst_dir_fd=folder)
            except FileExistsError:
                if not replace:
                    raise
                os.link(source, draft, src_dir_fd=folder, dst_dir_fd=folder)
                os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(OSError):
            os.unlink(draft, dir_fd=folder)


def _create(folder: int, draft: str) -> tuple[int, str]:
    """Makes an empty file. Returns its descriptor, and a path that it can be linked from.

    Where the file system allows, the file has no name, so that a crash leaves nothing behind.
    """
    if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
        with suppress(OSError):
            descriptor = os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o666, dir_fd=folder)
            return descriptor, f"/proc/self/fd/{descriptor}"
    return os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder), draft
