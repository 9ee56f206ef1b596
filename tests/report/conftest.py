import os

import pytest

from fixtures.support import require_program, skip_missing


@pytest.fixture(scope="session")
def browser():
    try:
        from selenium import webdriver
    except ImportError:
        skip_missing("selenium")
    options = webdriver.ChromeOptions()
    options.binary_location = require_program("chromium")
    for flag in (
        "--headless",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-dev-shm-usage",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # Without an explicit driver path, Selenium would download one.
    with webdriver.Chrome(
        options, webdriver.ChromeService(require_program("chromedriver"))
    ) as driver:
        yield driver
