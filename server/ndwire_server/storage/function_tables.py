"""The tables of published functions and of sharing, as typed operations. See `tables.py`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

SOURCE = ""
"""Among the names of a function's tensors, this stands for its graph or model."""

SharedKind: TypeAlias = Literal["function", "tensor"]


class FunctionRow(NamedTuple):
    """One version of a function."""

    owner: str
    name: str
    version: int
    kind: str
    batched: bool
    published: float
    """In seconds since 1970."""
    request_id: str
    size: int
    """The bytes of its blobs."""
    ports: str
    """Its inputs and outputs, as JSON."""


class FunctionTable(ABC):
    @abstractmethod
    def insert(self, row: FunctionRow, blobs: Mapping[str, int]) -> FunctionRow:
        """Adds a row under a version that its name has never had, and returns it with that.

        `blobs` has the key of each of its tensors and of `SOURCE`, all of which have rows.
        """

    @abstractmethod
    def get(self, owner: str, name: str, version: int) -> FunctionRow:
        """Reads a version that `versions` has listed."""

    @abstractmethod
    def blobs(self, row: FunctionRow) -> dict[str, int]: ...

    @abstractmethod
    def versions(self, owner: str, name: str) -> tuple[int, ...]:
        """Lists a name's versions, rising."""

    @abstractmethod
    def by_request(self, owner: str, name: str, request_id: str) -> int | None:
        """Finds the version that a request made."""

    @abstractmethod
    def names(self, owner: str, after: str, count: int) -> list[str]:
        """Lists, in order, up to `count` names that have a version and come after `after`."""

    @abstractmethod
    def delete(self, owner: str, name: str, version: int) -> set[int]:
        """Deletes a version, and returns its blobs."""


class Audience(NamedTuple):
    """The tenants, besides its owner, who may read something."""

    tenants: frozenset[str] = frozenset()
    everyone: bool = False

    def includes(self, tenant: str) -> bool:
        return self.everyone or tenant in self.tenants

    def is_within(self, other: "Audience") -> bool:
        """Whether it names nobody that the other does not."""
        return self.tenants <= other.tenants and self.everyone <= other.everyone


NOBODY = Audience()


class SharedName(NamedTuple):
    owner: str
    name: str

    @property
    def in_full(self) -> str:
        """What other tenants know it by."""
        return f"{self.owner}/{self.name}"


class ShareTable(ABC):
    """Who may read each function and each named tensor."""

    @abstractmethod
    def put(self, kind: SharedKind, shared: SharedName, audience: Audience) -> None:
        """Replaces an audience."""

    @abstractmethod
    def get(self, kind: SharedKind, shared: SharedName) -> Audience: ...

    @abstractmethod
    def find(self, kind: SharedKind, reader: str, full_name: str) -> SharedName | None:
        """Finds what a tenant may read as "owner/name". The longest owner's name that fits wins."""

    @abstractmethod
    def page(
        self, kind: SharedKind, reader: str, prefix: str, after: str, count: int
    ) -> list[SharedName]:
        """Lists up to `count` things that others share with a tenant, in order of full name.

        Those names have the prefix, and come after `after`.
        """
