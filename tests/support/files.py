"""A path that notes what the readers do with it."""

from dataclasses import dataclass, field


@dataclass
class Log:
    opened: list = field(default_factory=list)
    listed: list = field(default_factory=list)
    bytes: int = 0


class Watched:
    def __init__(self, inner, is_remote=False, log=None):
        self.inner, self.is_remote, self.log = inner, is_remote, log or Log()
        self.name, self.is_folder = inner.name, inner.is_folder

    def __str__(self):
        return str(self.inner)

    def __truediv__(self, name):
        return type(self)(self.inner / name, self.is_remote, self.log)

    @property
    def parent(self):
        return type(self)(self.inner.parent, self.is_remote, self.log)

    def children(self):
        self.log.listed.append(str(self))
        return self.inner.children()

    def open(self):
        file = self.inner.open()
        self.log.opened.append(str(self))
        read_into = file.read_into

        def counted(offset, buffer):
            self.log.bytes += len(buffer)
            read_into(offset, buffer)

        file.read_into = counted
        return file
