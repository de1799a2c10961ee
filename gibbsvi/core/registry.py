"""Methods and metrics by name: those that we ship, and any that are added from outside."""

from typing import Generic, Protocol, TypeVar

from gibbsvi.runs import InputError, check_choice


class Named(Protocol):
    @property
    def name(self) -> str: ...


Entry = TypeVar("Entry", bound=Named)


class Registry(dict[str, Entry], Generic[Entry]):
    def __init__(self, what: str, *entries: Entry) -> None:
        super().__init__((entry.name, entry) for entry in entries)
        self.what = what

    def add(self, entry: Entry) -> None:
        """Stored results go by name, so one name never stands for two things."""
        if entry.name in self:
            raise InputError(f"there is already a {self.what} named {entry.name!r}")
        self[entry.name] = entry

    def find(self, name: object) -> Entry:
        """The entry that a user names, in any letter case."""
        return self[check_choice(self.what, name, self)]
