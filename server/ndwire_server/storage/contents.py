"""Finds a tenant's large blobs by their contents, so that a client need not send them again."""

from collections import defaultdict
from collections.abc import Iterable

from ndwire.ops.spec import Form, Spec
from ndwire.wire.tensors import MIN_FOUND_BYTES


class Contents:
    """The checksums of the large blobs that have rows. Use it under the database's lock.

    Each tenant has an index of its own, so a search never touches what another has stored.
    """

    def __init__(self, blobs: Iterable[tuple[str, int, Spec, int]]) -> None:
        self._by_tenant = defaultdict[str, dict[Form, dict[int, int]]](dict)
        self._places: dict[int, tuple[str, Form]] = {}
        for each in blobs:
            self.add(*each)

    def add(self, tenant: str, key: int, spec: Spec, checksum: int) -> None:
        if spec.nbytes >= MIN_FOUND_BYTES:
            self._by_tenant[tenant].setdefault(spec.form, {})[key] = checksum
            self._places[key] = tenant, spec.form

    def discard(self, key: int) -> None:
        if place := self._places.pop(key, None):
            forms, form = self._by_tenant[place[0]], place[1]
            del forms[form][key]
            if not forms[form]:
                del forms[form]

    def checksums(self, tenant: str, spec: Spec) -> dict[int, int]:
        """The checksum of each of the tenant's blobs of that dtype and shape, by key."""
        return self._by_tenant[tenant].get(spec.form, {})
