"""Everything that reads a live run's journal, and what comes back from the server."""

import contextlib
import math
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import msgspec

from observer.commands import Command
from observer.guard import Guard
from observer.journal.segments import COMMANDS_FILE, delete_journal
from observer.journal.writer import JournalWriter

if TYPE_CHECKING:
    from observer.journal.feed import Feed
    from observer.journal.shipper import Shipper
    from observer.reporters import Reporter
    from observer.transport import Transport


class Delivery:
    """Its readers are imported only when used, which keeps a plain local run quick to start."""

    def __init__(
        self,
        journal: JournalWriter,
        transport: "Transport | None",
        reporters: "Sequence[Reporter]",
        guard: Guard,
        on_command: Callable[[Command], None],
    ) -> None:
        self._journal, self._guard, self._on_command = journal, guard, on_command
        self._feed: Feed | None = None
        self._shipper: Shipper | None = None
        self._last_command = 0
        if journal.directory is not None and reporters:
            from observer.journal import feed

            self._feed = feed.Feed(journal, reporters, guard)
        if journal.directory is not None and transport is not None:
            from observer.journal import shipper

            self._shipper = shipper.Shipper(journal, transport, guard, on_command, self._still_needed_from)

    def poll_local_commands(self) -> None:
        """Called every second, so it also sees to it that the journal's directory is still there."""
        self._journal.keep_in_place()
        if self._shipper is not None or self._journal.directory is None:
            return
        path = os.path.join(self._journal.directory, COMMANDS_FILE)
        with contextlib.suppress(OSError, msgspec.DecodeError), open(path, "rb") as file:
            for command in msgspec.json.decode(file.read(), type=list[Command]):
                if command.number > self._last_command:
                    self._last_command = command.number
                    self._on_command(command)

    def wait(self, deadline: float) -> bool:
        """Whether the journal takes records, and they have reached server and reporters by the monotonic `deadline`."""
        self._journal.keep_in_place()
        end = self._journal.end_offset()
        reached = [reader.wait_until(end, deadline) for reader in (self._shipper, self._feed) if reader]
        return all(reached) and not self._journal.failing

    def finish(self, deadline: float) -> bool:
        """For a closed journal: deliver the rest, stop, and delete it if the server has it all."""
        self._journal.keep_in_place()
        directory, shipper, end = self._journal.directory, self._shipper, self._journal.end_offset()
        shipped = shipper is not None and shipper.drain(end, deadline)
        reported = self._feed is None or self._feed.wait_until(end, deadline)
        for reader in (shipper, self._feed):
            if reader is not None:
                reader.stop()
        if shipped and directory is not None:
            with contextlib.suppress(OSError):
                delete_journal(directory)
        elif shipper is not None:
            import shlex

            url = str(self._journal.header.destination)
            cause = shipper.trouble or f"{url} did not take everything in time"
            advice, options = f"{cause}; unless a later run does, send the rest with", ["--url", url]
            if shipper.has_project_conflict:
                advice, options = "the id belongs to another project; store this job with", [*options, "--id", "NEW_ID"]
            self._guard.warn_once(
                "undelivered", f"{advice}: {shlex.join(['observer', 'sync', *options, str(directory)])}"
            )
        return (shipped or shipper is None) and reported and not self._journal.failing

    def _still_needed_from(self) -> float:
        return math.inf if self._feed is None else self._feed.offset
