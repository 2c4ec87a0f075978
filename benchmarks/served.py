"""A `tenuto serve` of a benchmark's own: on a free loopback port, with a scratch home."""

import os
import re
import sys
import time
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil

from tenuto.store import Store


@dataclass(frozen=True)
class Served:
    url: str
    process: psutil.Process
    home: Path

    @property
    def log(self):
        return (self.home / "log").read_text("utf-8", "replace")

    def client(self):
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        return httpx.AsyncClient(base_url=self.url, timeout=None, limits=limits, trust_env=False)

    def total(self, measure):
        """The sum over the server and its children, which render templates and try files."""
        amount = measure(self.process)
        for child in self.process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                amount += measure(child)
        return amount

    def megabytes(self):
        return self.total(lambda process: process.memory_info().rss) / 1e6

    def cpu_seconds(self):
        return self.total(lambda process: sum(process.cpu_times()[:4]))  # with ended children


@contextmanager
def served(models, home=None, **flags):
    """`models` maps the names that it will have to models of the user's. No weights are copied."""
    flags = {"prompt_cache": "off"} | flags  # which would spare a later round its prompts
    given = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if value]
    command = [sys.executable, "-m", "tenuto", "serve", "--host=127.0.0.1", "--port=0", *given]
    with nullcontext(home) if home else TemporaryDirectory() as folder:
        home = Path(folder)
        for name, model in models.items():
            Store(home).pull(Store().resolve(model).path, name=name)
        own = {"TENUTO_HOME": str(home), "TENUTO_PAUSED": "", "TENUTO_API_KEY": ""}
        with (
            (home / "log").open("wb") as log,
            psutil.Popen(command, stderr=log, env=os.environ | own) as process,
        ):
            try:
                yield Served(_address(process, home / "log"), process, home)
            finally:
                with suppress(psutil.NoSuchProcess):
                    process.terminate()


def _address(process, log):
    while not (found := re.search(r"Listening on (\S+)\s", log.read_text("utf-8", "replace"))):
        if process.poll() is not None:
            raise SystemExit(f"The server did not start: {log.read_text('utf-8', 'replace')}")
        time.sleep(0.05)
    return found[1]
