"""Failures that have an answer for the caller. Each message names the cause."""


class ServiceError(Exception):
    status = 500

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class NotFoundError(ServiceError):
    status = 404


class InvalidError(ServiceError):
    status = 422


class TooLargeError(ServiceError):
    status = 413


class BusyError(ServiceError):
    """Nothing was stored, and the same request will work later."""

    status = 503
    retry_after_s = 1


class BacklogError(BusyError):
    """Local journals that the request needs are still being ingested. The message gives the progress."""

    # The server has already waited, and this value is what makes a client keep retrying.
    retry_after_s = 0


class DatabaseUnavailableError(BusyError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the database is not available: {cause}")


class DiskFullError(DatabaseUnavailableError):
    """SQLite could not extend a file."""


class InsufficientStorageError(ServiceError):
    """A read or a deletion cannot be completed until space is freed on the store's disk."""

    status = 507


class StartupError(Exception):
    """The service cannot start. The message says what to do about it."""
