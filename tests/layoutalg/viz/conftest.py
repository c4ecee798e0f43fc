import pytest

from tests.layoutalg.viz.browsing import Visitor, launch


@pytest.fixture(
    scope="package", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)]
)
def _visitor(request):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = launch(playwright, request.param)
        yield Visitor(browser)
        browser.close()


@pytest.fixture
def user(_visitor):
    _visitor.trouble.clear()
    yield _visitor
    assert not _visitor.trouble
