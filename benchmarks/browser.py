"""The machine's own Chromium and Firefox, headless and without their background traffic."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from typing import Any

from playwright.sync_api import Browser, sync_playwright

_FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--disable-lcd-text",  # no coloured fringes in a screenshot
)


def chromium() -> contextlib.AbstractContextManager[Browser]:
    return _launched("chromium", args=_FLAGS)


def firefox() -> contextlib.AbstractContextManager[Browser]:
    """Over WebDriver BiDi, for which Playwright needs no build of its own."""
    return _launched("firefox", channel="moz-firefox")


@contextlib.contextmanager
def _launched(name: str, **options: Any) -> Iterator[Browser]:
    if (path := shutil.which(name)) is None:
        raise FileNotFoundError(f"there is no {name} on the PATH")
    with sync_playwright() as playwright:
        browser = playwright[name].launch(executable_path=path, **options)
        with contextlib.closing(browser):
            yield browser
