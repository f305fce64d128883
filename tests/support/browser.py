"""A real Chromium browser that records console errors and requests to other origins."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from playwright.sync_api import Page, sync_playwright

CHROMIUM = shutil.which("chromium")


@contextmanager
def open_browser(url: str, **options: Any) -> Iterator[tuple[Page, list[str]]]:
    """Yield a page created with `options`, and a list of its errors and of its requests outside `url`."""
    with sync_playwright() as playwright:
        # No host name resolves, which blocks the browser's background requests.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[rules, "--no-proxy-server"])
        page, errors = browser.new_page(**options), list[str]()
        page.set_default_timeout(120_000)
        allowed = (url, "data:", "file:")
        page.on("console", lambda message: errors.extend([message.text] * (message.type == "error")))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on(
            "request", lambda request: errors.extend([request.url] * (not request.url.startswith(allowed)))
        )
        page.on("dialog", lambda dialog: dialog.accept())
        yield page, errors
        browser.close()
