"""The service's settings. Each can also be an environment variable: OBSERVER_ and its name in capitals."""

import re
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import quote

from pydantic import AfterValidator, Field, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from observer import home
from observer_server.errors import StartupError
from observer_server.private_files import DATABASE_FILE


def check_token(text: str) -> str:
    """Return the token without the white space around it. An error never quotes it."""
    token = text.removeprefix("\ufeff").strip()
    if not token:
        raise ValueError("is blank")
    if not re.fullmatch(r"[!-~]{1,1024}", token):
        raise ValueError("must be one word of at most 1,024 ASCII letters, digits and punctuation")
    return token


def _check_prefix(text: str) -> str:
    parts = [part for part in text.split("/") if part]
    if not all(re.fullmatch(r"[\w.~@+-]+", part, re.ASCII) and part.strip(".") for part in parts):
        raise ValueError(f"must be a path such as /observer, got {text!r}")
    return "".join(f"/{part}" for part in parts)


Directory = Annotated[Path, AfterValidator(lambda path: Path(home.data_dir(path)))]
Token = Annotated[SecretStr, AfterValidator(lambda secret: SecretStr(check_token(secret.get_secret_value())))]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="OBSERVER_", env_ignore_empty=True, hide_input_in_errors=True)

    host: str = Field(default="127.0.0.1", min_length=1)
    port: int = Field(default=home.DEFAULT_PORT, ge=0, le=65535)
    dir: Directory = Field(default_factory=lambda: Path(home.data_dir()))
    database_url: SecretStr | None = None
    journals: list[Directory] = []
    """More data directories whose local runs are followed."""
    token: Token | None = None
    write_token: Token | None = None
    read_token: Token | None = None
    no_auth: bool = False
    root_path: Annotated[str, AfterValidator(_check_prefix)] = ""
    workers: int = Field(default=1, ge=1, le=256)

    @model_validator(mode="after")
    def _sqlite_has_one_owner(self) -> Self:
        if self.workers > 1 and self.uses_sqlite:
            raise ValueError("several workers need PostgreSQL: give --database-url, or leave --workers out")
        return self

    @model_validator(mode="after")
    def _tokens_differ(self) -> Self:
        given = [token for token in (self.token, self.write_token, self.read_token) if token is not None]
        if len(set(given)) < len(given):
            raise ValueError("OBSERVER_TOKEN, OBSERVER_WRITE_TOKEN and OBSERVER_READ_TOKEN must all differ")
        return self

    @field_validator("port", mode="before")
    @classmethod
    def _not_a_service_link(cls, port: object) -> object:
        # Beside a Service named "observer", Kubernetes gives every pod OBSERVER_PORT=tcp://ADDRESS:PORT.
        return home.DEFAULT_PORT if isinstance(port, str) and port.startswith("tcp://") else port

    @field_validator("database_url")
    @classmethod
    def _only_postgres(cls, url: SecretStr | None) -> SecretStr | None:
        # A SQLite file outside the directory would have no lock.
        text = url.get_secret_value().strip() if url else None
        if text is not None and not text.startswith(("postgres://", "postgresql://", "postgresql+psycopg://")):
            raise ValueError("must look like postgresql://user:password@host/name; SQLite's place is set by --dir")
        # Part of a password with a bare @ would be taken for the host, and be quoted in every error.
        if text is not None and text.count("@") > 1:
            raise ValueError("has more than one @: write an @ in the user or password as %40")
        return url

    @property
    def database(self) -> str:
        if self.database_url is not None:
            return self.database_url.get_secret_value().strip()
        return f"sqlite:///{quote(str(self.dir / DATABASE_FILE))}"

    @property
    def uses_sqlite(self) -> bool:
        return self.database_url is None


def parse_settings[S: BaseSettings](settings_type: type[S], **overrides: Any) -> S:
    """Read the environment, except for `overrides`. Raise a `StartupError` that names the first invalid setting."""
    try:
        return settings_type(**overrides)
    except ValidationError as error:
        first, prefix = error.errors()[0], settings_type.model_config["env_prefix"]
        location = "".join(f"{name} ({prefix}{str(name).upper()}): " for name in first["loc"][:1])
        raise StartupError(location + first["msg"].removeprefix("Value error, ")) from None


def load_settings(**given: Any) -> Settings:
    """Options that were left out come from the environment."""
    try:
        return parse_settings(Settings, **{name: value for name, value in given.items() if value is not None})
    except SettingsError:
        raise StartupError('OBSERVER_JOURNALS must be a JSON list, such as ["/data/a", "/data/b"]') from None
