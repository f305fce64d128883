"""Reads and writes jobs and trials. Every write is durable when its method returns."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from typing import Any, Literal

import sqlalchemy as sa

from nasmith.errors import NasmithError
from nasmith.schemas.job import FINISHED_STATES, Job
from nasmith.schemas.trial import PENDING_STATES, Probabilities, format_trial_id
from nasmith_master.errors import NotFoundError
from nasmith_master.storage import parsing
from nasmith_master.storage.advisory_lock import AdvisoryLock
from nasmith_master.storage.migrations import upgrade_schema
from nasmith_master.storage.parsing import RecordT, Row
from nasmith_master.storage.rows import ChartRow, FinishedTrialRow, StoredTrial
from nasmith_master.storage.tables import agent_data, jobs, trials

SortKey = Literal["number", "state", "level", "reward", "params", "macs", "latency_ms"]
_JOB_COLUMNS, _TRIAL_COLUMNS = set(jobs.c.keys()), set(trials.c.keys())
_UPDATE_JOB = jobs.update().where(jobs.c.id == sa.bindparam("where_id"))
_UPDATE_TRIAL = trials.update().where(
    trials.c.job == sa.bindparam("where_job"), trials.c.number == sa.bindparam("where_number")
)
_IS_COMPLETED, _IS_SEARCH_TRIAL = trials.c.state == "completed", trials.c.role == "search"


class JobStore:
    """The jobs, trials and agent data in the database at `url`, which is migrated when it is opened."""

    def __init__(self, url: str | sa.URL) -> None:
        url = sa.make_url(url)
        is_sqlite = url.get_backend_name() == "sqlite"
        self._engine = sa.create_engine(url, pool_pre_ping=not is_sqlite, pool_size=16, max_overflow=32)
        # SQLite allows one writer. Waiting on a lock is faster than its busy handler, and cannot time out.
        self._write_lock = threading.Lock() if is_sqlite else nullcontext()
        if is_sqlite:
            sa.event.listen(self._engine, "connect", _configure_sqlite)
            sa.event.listen(self._engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        self.advisory_lock = AdvisoryLock(url) if url.get_backend_name() == "postgresql" else None
        try:
            with self._begin_transaction() as connection:
                upgrade_schema(connection)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self.advisory_lock:
            self.advisory_lock.close()
        self._engine.dispose()

    def create_job(self, job: Job, queued: Sequence[StoredTrial], warm_start: list[Any]) -> None:
        """Insert `job`, its `queued` trials and its `warm_start` results in one transaction."""
        with self._begin_transaction() as connection:
            connection.execute(jobs.insert(), job.model_dump(include=_JOB_COLUMNS))
            if queued:
                connection.execute(trials.insert(), [_dump_trial(trial) for trial in queued])
            if warm_start:
                connection.execute(agent_data.insert().values(job=job.id, kind="borrowed", value=warm_start))

    def save_job(
        self, old: Job, job: Job, added: Sequence[StoredTrial], changed: Sequence[StoredTrial]
    ) -> None:
        """Atomically write the fields of `job` that differ from `old`, and the added and changed trials."""
        fields = {name for name in jobs.c.keys()[1:] if getattr(job, name) is not getattr(old, name)}
        job_row = job.model_dump(include={"elapsed", *fields})
        with self._begin_transaction() as connection:
            connection.execute(_UPDATE_JOB, {"where_id": job.id, **job_row})
            if added:
                connection.execute(trials.insert(), [_dump_trial(trial) for trial in added])
            if changed:
                rows = [{"where_job": t.job, "where_number": t.number, **_dump_trial(t)} for t in changed]
                connection.execute(_UPDATE_TRIAL, rows)

    def fail_job(self, job_id: str, error: str | None) -> None:
        """Mark a job as failed and cancel its pending trials, without parsing or altering anything else."""
        now, in_job = datetime.now(UTC), trials.c.job == job_id
        with self._begin_transaction() as connection:
            last_sequence = connection.scalar(sa.select(sa.func.max(trials.c.sequence)).where(in_job)) or 0
            pending = sa.select(trials.c.number).where(in_job, trials.c.state.in_(PENDING_STATES))
            for sequence, number in enumerate(connection.scalars(pending).all(), last_sequence + 1):
                update = trials.update().where(in_job, trials.c.number == number)
                connection.execute(update.values(state="cancelled", sequence=sequence, finished_at=now))
            by_state = sa.select(trials.c.state, sa.func.count()).where(in_job).group_by(trials.c.state)
            trial_counts = {row[0]: row[1] for row in connection.execute(by_state)}
            changes = {"state": "failed", "error": error, "finished_at": now, "paused_in": None}
            connection.execute(_UPDATE_JOB, {"where_id": job_id, "trials": trial_counts, **changes})

    def delete_job(self, job_id: str) -> None:
        """Delete a job. Its trials and agent data are deleted by cascade."""
        with self._begin_transaction() as connection:
            connection.execute(jobs.delete().where(jobs.c.id == job_id))

    def get_job(self, job_id: str, *, for_update: bool = False) -> Job:
        """Return the job `job_id`, or raise `NotFoundError`.

        With `for_update`, waits for any transaction on the row that has lost its client but may still commit.
        """
        query = jobs.select().where(jobs.c.id == job_id)
        if job_id.isalnum() and (rows := self._read_jobs(query.with_for_update() if for_update else query)):
            return rows[0][1]
        raise NotFoundError(f"there is no job {job_id!r:.60}")

    def list_jobs(self, before_serial: int | None, limit: int) -> list[tuple[int, Job]]:
        """Return up to `limit` pairs of (serial number, job) below `before_serial`, newest first."""
        query = jobs.select().order_by(jobs.c.serial.desc()).limit(limit)
        return self._read_jobs(query if before_serial is None else query.where(jobs.c.serial < before_serial))

    def count_jobs_by_state(self) -> dict[str, int]:
        query = sa.select(jobs.c.state, sa.func.count().label("job_count")).group_by(jobs.c.state)
        return {row["state"]: row["job_count"] for row in self._fetch_rows(query)}

    def list_unfinished_jobs(self) -> list[Job]:
        """Return the unfinished jobs, oldest first. A job whose row is invalid has the state `failed`."""
        query = jobs.select().where(jobs.c.state.not_in(FINISHED_STATES)).order_by(jobs.c.serial)
        return [job for _, job in self._read_jobs(query)]

    def get_trial(self, job_id: str, number: int) -> StoredTrial:
        """Return the job's trial `number`, or raise `NotFoundError`."""
        if matches := self._read_trials(job_id, trials.c.number == number):
            return matches[0]
        raise NotFoundError(f"there is no trial {format_trial_id(job_id, number)!r}")

    def list_trials(self, job_id: str, after: int, limit: int, state: str | None = None) -> list[StoredTrial]:
        """Return up to `limit` trials with a number above `after`, optionally only those in `state`."""
        has_state = trials.c.state == state if state else sa.true()
        return self._read_trials(job_id, trials.c.number > after, has_state, limit=limit)

    def list_pending_trials(self, job_id: str) -> list[StoredTrial]:
        """Return the queued and running trials. Raises `NasmithError` if the row of one is invalid."""
        pending_trials = self._read_trials(job_id, trials.c.state.in_(PENDING_STATES))
        for trial in pending_trials:
            if trial.state == "failed":
                raise NasmithError(trial.error)
        return pending_trials

    def list_finished_trials(self, job_id: str, after: int, limit: int = 500) -> list[StoredTrial]:
        """Return up to `limit` finished trials with a sequence number above `after`, in sequence order."""
        return self._read_trials(job_id, trials.c.sequence > after, order=[trials.c.sequence], limit=limit)

    def iterate_finished_rows(self, job_id: str, after: int) -> Iterator[FinishedTrialRow]:
        """Yield the rows of all finished trials with a sequence number above `after`, in sequence order."""
        query = sa.select(*trials.c[FinishedTrialRow._fields]).order_by(trials.c.sequence)
        query = query.where(trials.c.job == job_id, trials.c.sequence > after)
        with self._engine.connect() as connection:
            yield from map(FinishedTrialRow._make, connection.execute(query))

    def list_chart_rows(self, job_id: str) -> list[ChartRow]:
        """Return the rows of the job's completed search trials, in sequence order."""
        query = sa.select(*trials.c[ChartRow._fields[:-3]], trials.c.note).order_by(trials.c.sequence)
        query = query.where(trials.c.job == job_id, _IS_COMPLETED, _IS_SEARCH_TRIAL)
        with self._engine.connect() as connection:
            rows = connection.execute(query).all()
        return [ChartRow._make([*row, *_get_agent_values(note)]) for *row, note in rows]

    def list_sorted_trials(
        self, job_id: str, key: SortKey, offset: int, limit: int, *, descending: bool
    ) -> list[StoredTrial]:
        """Return `limit` trials from `offset`, sorted by the column `key` and then by descending reward."""
        primary_order = trials.c[key].desc() if descending else trials.c[key].asc()
        order = [primary_order.nulls_last(), trials.c.reward.desc().nulls_last(), trials.c.number]
        page = sa.select(trials.c.number).filter_by(job=job_id).order_by(*order).offset(offset).limit(limit)
        return self._read_trials(job_id, trials.c.number.in_(page), order=order)

    def get_probabilities(self, job_id: str) -> Probabilities:
        """Return a supernet's block probabilities, stored in the `note` of the job's first trial."""
        return Probabilities.model_validate(
            next((t.note for t in self.list_trials(job_id, 0, 1)), None) or {}
        )

    def find_trials_by_key(self, job_id: str, key: str, limit: int | None = None) -> list[StoredTrial]:
        """Return up to `limit` trials of the architecture `key`, oldest first."""
        return self._read_trials(job_id, trials.c.key == key, limit=limit)

    def list_final_trials(self, job_id: str) -> list[StoredTrial]:
        """Return the trials of final training: for each task, the winner and then its baselines."""
        return self._read_trials(job_id, trials.c.role.not_in(("search", "supernet")))

    def list_best_trials(self, job_id: str, limit: int, task: str | None = None) -> list[StoredTrial]:
        """Return the `limit` best architectures for `task`, each at the highest level that it completed.

        Baselines are excluded. Duplicates are removed in Python, because in SQL, PostgreSQL would scan the
        table for higher levels.
        """
        conditions, fetch_count = (trials.c.role.in_(("search", "winner")), _match_task(task)), limit
        while True:
            ranked = self._rank_trials(job_id, fetch_count, *conditions)
            highest: dict[tuple[str, str | None], StoredTrial] = {}
            for trial in ranked:
                highest.setdefault((trial.key, trial.task), trial)
            if len(highest) >= limit or len(ranked) < fetch_count:
                return list(highest.values())[:limit]
            fetch_count *= 2

    def list_best_at_level(self, job_id: str, level: int, limit: int) -> list[StoredTrial]:
        """Return the `limit` search trials with the highest reward at `level`."""
        return self._rank_trials(job_id, limit, trials.c.level == level, _IS_SEARCH_TRIAL)

    def get_pareto_front(self, job_id: str, cost: str, task: str | None = None) -> list[StoredTrial]:
        """Return the level 0 trials whose reward exceeds that of every trial with less in the column `cost`.

        The result is sorted by ascending cost.
        """
        order = [trials.c[cost], trials.c.reward.desc(), trials.c.number]
        previous_max = sa.func.max(trials.c.reward).over(order_by=order, rows=(None, -1))
        is_on_front = previous_max.is_(None) | (trials.c.reward > previous_max)
        query = sa.select(trials.c.number, is_on_front.label("is_on_front")).filter_by(job=job_id, level=0)
        query = query.where(_IS_COMPLETED, _IS_SEARCH_TRIAL, trials.c[cost].is_not(None), _match_task(task))
        candidates = query.subquery()
        front = sa.select(candidates.c.number).where(candidates.c.is_on_front)
        return self._read_trials(job_id, trials.c.number.in_(front), order=order)

    def load_agent_data(self, job_id: str, name: Literal["snapshot", "borrowed"]) -> Any:
        """Return the agent's snapshot or the warm start results (`borrowed`), or None if there are none."""
        rows = self._fetch_rows(agent_data.select().filter_by(job=job_id, kind=name))
        return rows[0]["value"] if rows else None

    def save_snapshot(self, job_id: str, snapshot: Any) -> None:
        """Replace the stored snapshot of the job's agent with `snapshot`."""
        with self._begin_transaction() as connection:
            connection.execute(agent_data.delete().filter_by(job=job_id, kind="snapshot"))
            connection.execute(agent_data.insert().values(job=job_id, kind="snapshot", value=snapshot))

    def _rank_trials(self, job_id: str, limit: int, *where: Any) -> list[StoredTrial]:
        """Return the completed, uncached trials that satisfy `where`, by descending level and reward."""
        order = [trials.c.level.desc(), trials.c.reward.desc(), trials.c.params, trials.c.number]
        return self._read_trials(job_id, _IS_COMPLETED, ~trials.c.cached, *where, order=order, limit=limit)

    def _read_trials(
        self, job_id: str, *where: Any, order: Sequence[Any] = ("number",), limit: int | None = None
    ) -> list[StoredTrial]:
        query = trials.select().where(trials.c.job == job_id, *where).order_by(*order).limit(limit)
        records = self._read_records(trials, query, parsing.parse_trial, parsing.create_failed_trial)
        return [trial for _, trial in records]

    def _read_jobs(self, query: sa.Select[Any]) -> list[tuple[int, Job]]:
        records = self._read_records(jobs, query, parsing.parse_job, parsing.create_failed_job)
        return [(row["serial"], job) for row, job in records]

    def _read_records(
        self,
        table: sa.Table,
        query: sa.Select[Any],
        parse: Callable[[Row], RecordT],
        create_failed: Callable[[Row, Exception], RecordT],
    ) -> list[tuple[Row, RecordT]]:
        """Return each row of `query` with the result of `parse`, or of `create_failed` if it is invalid."""
        with suppress(ValueError, TypeError):
            return [(row, parse(row)) for row in self._fetch_rows(query)]
        # A column that cannot be decoded fails the whole query, so each row is fetched separately.
        key_columns = [column for column in table.c if column.primary_key or column.unique]
        records: list[tuple[Row, RecordT]] = []
        for row in self._fetch_rows(query.with_only_columns(*key_columns)):
            try:
                for columns in self._fetch_rows(table.select().filter_by(**row)):
                    row.update(columns)
                    records.append((row, parse(row)))
            except (ValueError, TypeError) as error:
                records.append((row, create_failed(row, error)))
        return records

    def _fetch_rows(self, query: sa.Executable) -> list[dict[str, Any]]:
        with self._engine.connect() as connection:
            return [dict(row) for row in connection.execute(query).mappings()]

    @contextmanager
    def _begin_transaction(self) -> Iterator[sa.Connection]:
        with self._write_lock, self._engine.begin() as connection:
            yield connection


def _get_agent_values(note: dict[str, Any] | None) -> list[float | None]:
    """Return the last three fields of a `ChartRow` from `note`, where a plug-in may have stored any type."""
    values = (note.get(name) if note else None for name in ChartRow._fields[-3:])
    return [value if isinstance(value, int | float) else None for value in values]


def _match_task(task: str | None) -> sa.ColumnElement[bool]:
    """Return a filter for the trials of `task`. The column is NULL except in the trials of a supernet job."""
    return trials.c.task.is_(None) | (trials.c.task == task) if task else sa.true()


def _configure_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None  # the driver's implicit BEGIN would not cover a migration's DDL
    for pragma in ("busy_timeout=30000", "journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")


def _dump_trial(trial: StoredTrial) -> dict[str, Any]:
    return trial.model_dump(include=_TRIAL_COLUMNS)
