"""Configures the logging of a service process, on standard error."""

import logging

from pythonjsonlogger.json import JsonFormatter

from nasmith.settings import Settings

_PACKAGE_LOGGERS = ("nasmith", "nasmith_master", "nasmith_controller")


def configure_logging(service: str) -> None:
    """Apply the log format and level from the environment. JSON records carry `service` as a field."""
    settings, handler = Settings.load(), logging.StreamHandler()
    if settings.log_format == "json":
        fields, names = "%(levelname)s %(name)s %(message)s", {"levelname": "level", "name": "logger"}
        static = {"service": service}
        handler.setFormatter(JsonFormatter(fields, rename_fields=names, static_fields=static, timestamp=True))
    logging.basicConfig(handlers=[handler], format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for name in _PACKAGE_LOGGERS:
        logging.getLogger(name).setLevel(settings.log_level.upper())
