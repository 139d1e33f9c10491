"""Decides which runs and local journals can go, and removes them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from observer import Client, home
from observer.attempts import release_ids
from observer.journal.clocks import ClockEstimator
from observer.journal.records import DEFAULT_PROJECT
from observer.journal.segments import delete_journal
from observer.limits import check_id
from observer.results.holdings import Holdings
from observer.results.runs import RunInfo
from observer.transport import ObserverError
from observer_server.errors import InsufficientStorageError, InvalidError, NotFoundError
from observer_server.local_journals import LocalJournal, is_being_written, local_journals


@dataclass
class Plan:
    runs: list[RunInfo] = field(default_factory=list)
    journals: list[LocalJournal] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What the user must know before agreeing: what stays and why, and what is lost for good."""


class Remover:
    """For one store: the server at `url`, or with None the data directory's own."""

    def __init__(self, client: Client, url: str | None, data_dir: str) -> None:
        self._client, self._data_dir = client, data_dir
        self._ours: dict[str, list[LocalJournal]] = defaultdict(list)
        self._others: dict[str, list[LocalJournal]] = defaultdict(list)
        server = home.local_server(data_dir)
        self.place = url or (data_dir if server else _store_served_for(data_dir))

        def store_at(address: str | None) -> object:
            if not address or (server and server.answers_at(address)):
                return None
            parts = urlsplit(address.strip().rstrip("/"))
            return parts.scheme, parts.netloc.lower(), parts.path

        for journal in local_journals(data_dir):
            is_ours = store_at(journal.header.destination) == store_at(url)
            (self._ours if is_ours else self._others)[journal.header.run].append(journal)

    def plan_delete(self, run_ids: Iterable[str]) -> Plan:
        plan = Plan()
        for run_id in dict.fromkeys(run_ids):
            run, journals = self._find(run_id), self._ours[run_id]
            if run is None and not journals:
                raise NotFoundError(f"there is no run {run_id!r}")
            if run is not None:
                plan.runs.append(run)
                if run.status == "running":
                    plan.notes.append(f"{run_id} is running: the job goes on, and nothing more of it is stored")
            holdings = self._client.holdings(run_id)
            for journal in journals:
                if is_being_written(journal):
                    plan.notes.append(f"{journal.directory} stays: it is being written; prune removes it afterwards")
                    continue
                if run is not None and _is_of_other_project(journal, run, holdings):
                    plan.notes.append(f"{journal.directory} stays: it belongs to project {journal.header.project}")
                    continue
                plan.journals.append(journal)
                if _is_awaited(journal, holdings):
                    plan.notes.append(f"{journal.directory} holds records that were never stored, and they go too")
            for journal in self._others[run_id]:
                store = journal.header.destination or self._data_dir
                plan.notes.append(f"{journal.directory} stays: it belongs to {store}")
        return plan

    def plan_prune(self, before: float, project: str | None, *, keep_runs: bool) -> Plan:
        """Runs last heard from `before` that time, with their journals, and the journals of deleted runs."""
        plan = Plan()
        runs = {run.id: run for run in self._client.runs(project)}
        for run_id in sorted(runs.keys() | self._ours.keys()):
            run = runs.get(run_id)
            journals = [found for found in self._ours[run_id] if run or project in (None, found.header.project)]
            is_old = run is not None and run.last_seen < before and run.status != "running"
            holdings = self._client.holdings(run_id) if journals else Holdings({}, None, [])
            live = [journal for journal in journals if is_being_written(journal)]
            awaited = [journal for journal in journals if _is_awaited(journal, holdings)]
            if run is not None and is_old and not live and not awaited:
                plan.runs += [] if keep_runs else [run]
                plan.journals += journals
                continue
            plan.journals += [found for found in journals if _is_unwanted(found, holdings) and found not in live]
            if is_old and live:
                plan.notes.append(f"{run_id} stays: a process still has it open")
            elif awaited and not live and (is_old or (run is None and awaited[-1].modified < before)):
                plan.notes.append(f"{run_id} stays: {awaited[-1].directory} holds records that are not stored yet")
        elsewhere = [found for journals in self._others.values() for found in journals if found.modified < before]
        if elsewhere:
            plan.notes.append(f"journals that belong to another store stay: {len(elsewhere):,} in {self._data_dir}")
        return plan

    def carry_out(self, plan: Plan, *, spare_revived: bool) -> Plan:
        """Returns what was removed. With `spare_revived`, a run that was heard from since the plan stays."""
        done, spared = Plan(), set()
        postponed: list[RunInfo] = []
        for run in plan.runs:
            if spare_revived and (now := self._find(run.id)) and now.last_seen > run.last_seen:
                spared.add(run.id)
                done.notes.append(f"{run.id} stays: it has just been heard from")
                continue
            # On a full disk the journals go first, because the store needs free space to delete anything.
            if postponed or self._try_delete(run.id):
                postponed.append(run)
            else:
                done.runs.append(run)
        # Second, so that an interruption leaves journals that the store no longer wants, and prune finds them.
        self._delete_journals([journal for journal in plan.journals if journal.header.run not in spared], done)
        for run in postponed:
            # A run that the store never had is gone with its journals.
            if (error := self._try_delete(run.id)) and self._find(run.id):
                raise error
            done.runs.append(run)
        release_ids(self._data_dir, [run.id for run in done.runs])
        return done

    def _try_delete(self, run_id: str) -> ObserverError | None:
        """Returns the error if the store's disk is full."""
        try:
            self._client.delete(run_id)
        except ObserverError as error:
            if error.status == InsufficientStorageError.status:
                return error
            if error.status != 404:
                raise
        return None

    def _delete_journals(self, journals: list[LocalJournal], done: Plan) -> None:
        for journal in journals:
            try:
                delete_journal(journal.directory)
                done.journals.append(journal)
            except OSError as error:
                done.notes.append(f"{journal.directory} stays: {error.strerror}")

    def _find(self, run_id: str) -> RunInfo | None:
        try:
            return self._client.run(check_id(run_id))
        except ValueError as error:
            raise InvalidError(str(error)) from None
        except ObserverError as error:
            if error.status != 404:
                raise
            return None


def _store_served_for(data_dir: str) -> str:
    """A private server opens what `observer serve` would, and the question must name it."""
    from observer_server.settings import load_settings
    from observer_server.store.opening import describe

    settings = load_settings(dir=data_dir, workers=1)
    return data_dir if settings.uses_sqlite else describe(settings.database)


def _is_unwanted(journal: LocalJournal, holdings: Holdings) -> bool:
    header, deletion = journal.header, holdings.get_deletion()
    if header.journal in holdings.committed or deletion is None:
        return False
    age_s = ClockEstimator(journal.directory, header).read_time() - header.started
    return deletion.covers(header, header.started if holdings.clock is None else holdings.clock - age_s)


def _is_of_other_project(journal: LocalJournal, run: RunInfo, holdings: Holdings) -> bool:
    header = journal.header
    return header.journal not in holdings.committed and header.project not in (run.project, DEFAULT_PROJECT)


def _is_awaited(journal: LocalJournal, holdings: Holdings) -> bool:
    return holdings.committed.get(journal.header.journal, 0) < journal.end and not _is_unwanted(journal, holdings)
