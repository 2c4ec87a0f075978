"""The server's log, on standard error: lines for people, or one JSON object a line."""

import json
import logging
from datetime import UTC, datetime

from tenuto.server.config import Config

LOGGERS = ("tenuto.server", "tenuto.paused", "tenuto.llama")


class _Json(logging.Formatter):
    """A message whose values have names also gives them as fields."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": super().format(record)}
        return json.dumps(
            line | (record.args if isinstance(record.args, dict) else {}), default=str
        )


def start_logging(config: Config) -> None:
    """Other libraries' loggers never go below warnings, since they would quote URLs."""
    handler, level = logging.StreamHandler(), getattr(logging, config.log_level.upper())
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_Json() if config.log_format == "json" else text)
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.captureWarnings(True)
    for name in LOGGERS:
        logging.getLogger(name).setLevel(level)
