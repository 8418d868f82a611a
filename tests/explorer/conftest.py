import pytest

from tests.explorer.driver import Explorer


@pytest.fixture(
    scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.firefox)]
)
def browser(request):
    """A browser for one module, or Playwright's event loop would run on in later tests."""
    from benchmarks import browser

    with getattr(browser, request.param)() as started:
        yield started


@pytest.fixture
def full_driver(browser):
    if browser.browser_type.name != "chromium":
        pytest.skip("in Firefox, Playwright cannot double-click, see a download or set dark mode")


@pytest.fixture(scope="module")
def watched_page(browser):
    """One page for all tests, since each new page starts a process."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda each: each.is_navigation_request() or faults.append(each.url))
    return page, faults


@pytest.fixture
def page(watched_page):
    """Fails the test if a script throws, breaks the policy, or requests anything but the file."""
    page, faults = watched_page
    faults.clear()
    page.set_viewport_size({"width": 1920, "height": 800})
    page.emulate_media(color_scheme="light")
    yield page
    page.evaluate("location.protocol === 'file:' && localStorage.clear()")
    assert faults == []


@pytest.fixture
def explore(page, tmp_path):
    def open(program, hash="", **options):
        program.report(tmp_path / "report.html", **options)
        page.goto((tmp_path / "report.html").as_uri() + hash)
        return Explorer(page)

    return open
