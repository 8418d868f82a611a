"""The machine's own Chromium, headless and without its background traffic."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator

from playwright.sync_api import Browser, sync_playwright

_FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--disable-lcd-text",  # no coloured fringes in a screenshot
)


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    if (path := shutil.which("chromium")) is None:
        raise FileNotFoundError("there is no chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_FLAGS)
        with contextlib.closing(browser):
            yield browser
