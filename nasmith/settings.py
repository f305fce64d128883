"""The settings from environment variables, the state directory and the bearer tokens."""

import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Literal

from platformdirs import user_data_path
from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from nasmith.config import format_validation_errors
from nasmith.errors import NasmithError, SpecError

_WORKER_TOKEN_PREFIX = "nasmith-worker-"


class Settings(BaseSettings):
    """Each field is read from `NASMITH_<NAME>`."""

    model_config = SettingsConfigDict(env_prefix="NASMITH_", env_ignore_empty=True)

    home: Path = Field(default_factory=lambda: user_data_path("nasmith"))
    token: str | None = Field(None, pattern=r"^[!-~]+$", repr=False)
    url: str | None = Field(None, pattern=r"^https?://")
    database_url: str | None = Field(None, repr=False)
    cpus: int | None = Field(None, ge=1)
    gpus: int | None = Field(None, ge=0)
    trials_per_gpu: int = Field(4, ge=1, le=64)
    cache_gb: float = Field(50, gt=0)
    max_upload_gb: float = Field(100, gt=0)
    idle_seconds: float = Field(60, ge=0)
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["info", "warning", "error"] = "warning"

    @field_validator("log_format", "log_level", mode="before")
    @classmethod
    def _convert_to_lowercase(cls, value: str) -> str:
        return value.lower()

    @field_validator("home")
    @classmethod
    def _resolve_home(cls, home: Path) -> Path:
        return home.expanduser().resolve()

    @classmethod
    def load(cls) -> "Settings":
        """Read the environment, or raise a `SpecError` that names each invalid variable."""
        try:
            return cls()
        except ValidationError as error:
            errors = ({**e, "loc": (f"NASMITH_{str(e['loc'][0]).upper()}",)} for e in error.errors())
            raise SpecError(format_validation_errors(errors)) from error

    def ensure_directory(self, name: str = "") -> Path:
        """Create the subdirectory `name` of the state directory if it is missing, and return its path."""
        try:
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.home / name).mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise NasmithError(f"cannot use {self.home} as the state directory: {error.strerror}") from error
        return self.home / name

    def build_environment(self) -> dict[str, str]:
        """Return the environment variables that give a child process these settings."""
        values = {**self.model_dump(), "token": self.get_token()}
        variables = {f"NASMITH_{k.upper()}": "" if v is None else str(v) for k, v in values.items()}
        return {**os.environ, **variables}

    def get_token(self) -> str:
        """Return `NASMITH_TOKEN` if set, or else the state directory's token, generated on first use."""
        return self.token or load_or_create_secret(self.ensure_directory() / "token")


def derive_worker_token(token: str) -> str:
    """Derive from `token` one that authorizes only worker requests. The derivation is one-way."""
    if token.startswith(_WORKER_TOKEN_PREFIX):
        return token
    return _WORKER_TOKEN_PREFIX + hmac.new(token.encode(), b"worker", "sha256").hexdigest()


def load_or_create_secret(path: Path) -> str:
    """Return the secret in `path`, creating it atomically so that concurrent processes get the same one."""
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:  # mode 0600
            file.write(secrets.token_hex(32))
            file.flush()
            os.fsync(file.fileno())
            with suppress(FileExistsError):
                os.link(file.name, path)
    if not (secret := path.read_text().strip()):
        raise NasmithError(f"{path} is empty; delete it to get a new token")
    return secret
