"""What a server has of a run's journals."""

from typing import NamedTuple

import msgspec

from observer.journal.records import DEFAULT_PROJECT, Header


class Deletion(NamedTuple):
    time: float
    journal_ids: list[str]
    project: str | None = None

    def covers(self, header: Header, start_time: float) -> bool:
        """Whether a journal belongs to the deleted run. `start_time` is its start on the server's clock."""
        is_same_project = self.project is None or header.project in (self.project, DEFAULT_PROJECT)
        return header.journal in self.journal_ids or (start_time < self.time and is_same_project)


class Holdings(msgspec.Struct):
    committed: dict[str, int]
    """By journal id, the offset up to which it is stored."""
    deleted: float | None
    """When a run with this id was last deleted. Journals that started before then are not wanted."""
    refused: list[str]
    """The journals of runs that were deleted under this id, which are not wanted whatever their clocks said."""
    ranks: list[int] = []
    """Every rank that has written, also one that only posted points or is beyond the latest world."""
    deleted_project: str | None = None
    """The project of the deleted run. A journal that names another project is still wanted."""
    clock: float | None = None
    """The server's Unix time."""

    def get_deletion(self) -> Deletion | None:
        return None if self.deleted is None else Deletion(self.deleted, self.refused, self.deleted_project)
