"""Connects to the service that the settings specify, and starts one if none is running."""

from collections.abc import Sequence
from pathlib import Path

from nasmith.client.user import Client
from nasmith.errors import NasmithError
from nasmith.launcher.service import Service, ServiceAlreadyRunningError, start_service
from nasmith.settings import Settings


def connect(
    *, workers: bool = True, data_roots: Sequence[Path | str] = (), settings: Settings | None = None
) -> Client:
    """Return a client for `NASMITH_URL`, or else for the state directory's service, or else for a new one.

    A new service reads data under `data_roots`, has workers if `workers` is true, and stops when the
    client is closed. `settings` default to those of the environment.
    """
    settings = settings or Settings.load()
    if settings.url:
        return Client(settings.url, settings.get_token())
    return LocalClient(settings, workers, [Path(root).resolve() for root in data_roots])


class LocalClient(Client):
    """A client of the state directory's service, which it starts if none is running."""

    def __init__(self, settings: Settings, workers: bool, data_roots: Sequence[Path]) -> None:
        self._settings, self._needs_workers, self._data_roots = settings, workers, data_roots
        self.service: Service | None = None
        """The service, if this client started it."""
        self._is_temporary = False
        super().__init__(self._find_or_start_service(), settings.get_token())

    def close(self) -> None:
        super().close()
        if self.service:
            self.service.stop()

    def _find_or_start_service(self) -> str:
        """Return the URL of a running service that meets the need for workers, or else start one."""
        try:
            self.service = start_service(
                self._settings, workers=self._needs_workers, temporary=True, data_roots=self._data_roots
            )
            return self.service.url
        except ServiceAlreadyRunningError as error:
            if not error.address or (error.address.is_short_lived and self._needs_workers):
                raise NasmithError(f"{error}, without workers; stop it or use `nasmith serve`") from error
            self._is_temporary = error.address.is_temporary
            return error.address.url

    def _reconnect(self) -> bool:
        if self.service and self.service.error:
            raise NasmithError(self.service.error)
        if self._is_temporary and not self.service:  # the command that started it has exited
            self._http.base_url = self._find_or_start_service()
        return True
