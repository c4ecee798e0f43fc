import pytest

from tests.layoutalg.viz.browsing import Visitor, launch


@pytest.fixture(
    scope="package", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)]
)
def _visitor(request):
    from playwright.sync_api import Error, sync_playwright

    with sync_playwright() as playwright:
        browser = launch(playwright, request.param)
        try:
            visitor = Visitor(browser)
        except Error as error:
            if "unknown command" not in str(error):
                raise
            pytest.skip("this Firefox is too old for this Playwright; 153 works with 1.62")
        yield visitor
        browser.close()


@pytest.fixture
def user(_visitor):
    _visitor.trouble.clear()
    yield _visitor
    assert not _visitor.trouble
