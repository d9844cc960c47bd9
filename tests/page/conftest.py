"""The page, in headless Chromium."""

import mimetypes
from importlib.resources import files

import msgspec
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.page.staging import answer
from tests.support.standins import StandIn
from tests.support.waiting import PATIENCE_S, program
from vrammon.service.routes import HEADERS

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# The address bar's own pages would double what a window costs. This list replaces Playwright's, so it has the
# features that use the network too.
UNWANTED_FEATURES = (
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIOmniboxFullPopup,PreloadTopChromeWebUI,SpareRendererForSitePerProcess,"
    "AimEnabled,HttpsUpgrades,LensOverlay,MediaRouter,NetworkTimeServiceQuerying,OptimizationHints,PaintHolding,"
    "PreconnectToSearch"
)
SIZES = {"laptop": {"width": 1280, "height": 720}, "phone": {"width": 320, "height": 568}}
# The page's timer is left to the test, which so decides when an update comes and need not wait for one.
BY_HAND = "window.setTimeout = (poll) => { window.update = poll; }"


@pytest.fixture(scope="package")  # and no wider: while it is open, no asyncio test can run
def browser():
    executable = program("chromium")
    expect.set_options(timeout=1000 * PATIENCE_S)
    with sync_playwright() as playwright:
        arguments = [*OFFLINE, f"--disable-features={UNWANTED_FEATURES}", "--disable-gpu", "--no-first-run"]
        yield playwright.chromium.launch(executable_path=executable, args=arguments)


@pytest.fixture
def page(browser):
    with browser.new_page(viewport=SIZES["laptop"]) as page:
        errors = _errors_of(page)
        yield page
    assert not errors


class Stage(StandIn):
    """Serves the real page with made-up answers. All tests share its tab, as a new one costs more than most of them."""

    def __init__(self, page):
        super().__init__()
        self.page, self._answer, self.errors = page, None, _errors_of(page)
        self.overrides["*"] = self._serve
        page.add_init_script(BY_HAND)
        self.open()

    def open(self, fragment=""):
        self._answer = None
        self.page.goto("about:blank")
        self.page.goto(f"{self.url}/{fragment}")
        self.page.wait_for_function("() => window.update")

    def reset(self, size, scheme):
        self.show(answer())  # which leaves nothing to be open, selected or scrolled
        self.page.set_viewport_size(SIZES[size])
        self.page.emulate_media(color_scheme=scheme)

    def show(self, data):
        """With None, the daemon does not answer."""
        self._answer = data
        self.page.evaluate("update()")
        return self.page

    def _serve(self, handler):
        name = handler.path.rpartition("/")[2] or "index.html"
        if name == "data.json":
            return handler.reply(200, msgspec.json.encode(self._answer)) if self._answer else handler.reply(502)
        headers = {"Content-Type": f"{mimetypes.guess_type(name)[0]}; charset=utf-8", "Cache-Control": "max-age=600"}
        return handler.reply(200, (files("vrammon.service") / "page" / name).read_bytes(), **HEADERS | headers)


@pytest.fixture(scope="package")
def shared_stage(browser):
    with browser.new_page() as page:
        stage = Stage(page)
        yield stage
        stage.close()


@pytest.fixture
def stage(shared_stage, request):
    """A laptop in the light, unless the test is marked `everywhere`."""
    shared_stage.reset(*getattr(request, "param", "laptop light").split())
    yield shared_stage
    errors, shared_stage.errors[:] = shared_stage.errors[:], []
    assert not errors


def _errors_of(page):
    errors = []
    page.on("pageerror", errors.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
    return errors
