"""All of a server's or a worker's mounts, as each tenant sees them."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ndwire._formats.entry import Entry
from ndwire._formats.paths import Child, File, FilePath
from ndwire.errors import InvalidArgument, error, quote, unknown
from ndwire.v1 import tensor_pb2
from ndwire_server.base.meter import METER
from ndwire_server.base.mounting import MountSetting
from ndwire_server.storage.mounts.folder import IS_SUPPORTED, FolderStore
from ndwire_server.storage.mounts.headers import Headers
from ndwire_server.storage.mounts.paths import Mount, MountPath, check_names
from ndwire_server.storage.mounts.store import Store, StoreDown

log = logging.getLogger(__name__)


class Mounts:
    """Finds paths and tensors. A mount that a tenant may not use looks to it like none."""

    def __init__(self, settings: Iterable[MountSetting] = ()) -> None:
        self._mounts: dict[str, Mount] = {}
        self._headers = Headers()
        for each in settings:
            try:
                self._mounts[each.name] = Mount(each, _store(each.target))
            except InvalidArgument as cause:
                raise InvalidArgument(f"{each.flag}: {cause}") from None
            METER.mounted(each.label, "read", 0)
            METER.mounted(each.label, "written", 0)

    def check(self, data_dir: Path | None = None) -> None:
        """Raises unless each mount can be used. A store that is down may come back, and passes."""
        for mount in self._mounts.values():
            setting, store = mount.setting, mount.store
            where = f"{setting.flag}: {setting.target!r}"
            try:
                store.check()
            except StoreDown as cause:
                log.warning("%s is unavailable for now: %s", where, cause)
            except OSError as cause:
                raise InvalidArgument(
                    f"{where} cannot be listed: {cause.strerror or cause}"
                ) from None
            if not isinstance(store, FolderStore):
                continue
            if setting.writable and not os.access(store.root, os.W_OK):
                raise InvalidArgument(f"{where} is not writable")
            if data_dir and (_holds(store.root, data_dir) or _holds(data_dir, store.root)):
                raise InvalidArgument(
                    f"{where} holds or lies in the data directory {str(data_dir)!r}, which has "
                    "every tenant's data; mount another folder, or choose another --data-dir"
                )

    def close(self) -> None:
        for mount in self._mounts.values():
            mount.store.close()

    def usable_by(self, tenant: str) -> list[MountSetting]:
        settings = (self._mounts[name].setting for name in sorted(self._mounts))
        return [each for each in settings if each.tenants is None or tenant in each.tenants]

    def resolve(self, tenant: str, path: str) -> MountPath:
        """Gives the path for a text such as "data/a/b.npy". The file need not exist."""
        names = path.removesuffix("/").split("/")
        check_names(path, names)
        usable = [each.name for each in self.usable_by(tenant)]
        if names[0] not in usable:
            hint = "" if usable else "; the operator adds one with `ndwire serve --mount NAME=PATH`"
            raise error("NO_SUCH_MOUNT", unknown("mount", names[0], usable) + hint)
        return MountPath(self._mounts[names[0]], tuple(names[1:]))

    def root(self, tenant: str) -> FilePath:
        """Gives the folder that globs and keys start from, which holds the tenant's mounts."""
        return _Root(self, tenant)

    def entry(self, tenant: str, file: tensor_pb2.FileTensor) -> Entry:
        """Finds a whole tensor, in the version that is asked for. Its header may be cached."""
        name = file.name if file.HasField("name") else None
        return self._headers.entry(self.resolve(tenant, file.path), name, file.version)


@dataclass(frozen=True)
class _Root:
    mounts: Mounts
    tenant: str
    name = ""
    is_remote = False

    def __str__(self) -> str:
        return ""

    def __truediv__(self, name: str) -> MountPath:
        return self.mounts.resolve(self.tenant, name)

    @property
    def parent(self) -> FilePath:
        return self

    def is_folder(self) -> bool:
        return True

    def children(self) -> list[Child]:
        return [Child(each.name, True) for each in self.mounts.usable_by(self.tenant)]

    def open(self) -> File:
        raise IsADirectoryError("it is a folder")


def _store(target: str) -> Store:
    scheme, is_url, _ = target.partition("://")
    if not is_url:
        if not IS_SUPPORTED:
            raise InvalidArgument("this system cannot keep paths inside a folder, as Linux can")
        return FolderStore(Path(target).expanduser())
    if scheme != "s3":
        raise InvalidArgument(
            f"a mount is a folder or an s3:// URL, and not {quote(scheme + '://')}"
        )
    if not find_spec("obstore"):
        raise InvalidArgument("S3 needs obstore: install ndwire with its `storage` extra")
    from ndwire_server.storage.mounts.s3 import S3Store

    return S3Store(target)


def _holds(outer: Path, inner: Path) -> bool:
    """Compares folders and not their names, which may differ in case or by a bind mount."""
    inner = inner.resolve()
    return outer.exists() and any(x.exists() and x.samefile(outer) for x in (inner, *inner.parents))
