import pytest

from tests.layoutalg.viz.browsing import Visitor, launch


@pytest.fixture(
    scope="package", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)]
)
def browser(request):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, launch(playwright, request.param) as launched:
        yield launched


@pytest.fixture(scope="package")
def _visitor(browser):
    from playwright.sync_api import Error

    try:
        return Visitor(browser)
    except Error as error:
        if "unknown command" not in str(error):
            raise
        pytest.skip("this Firefox is too old for this Playwright; 153 works with 1.62")


@pytest.fixture
def user(_visitor):
    _visitor.trouble.clear()
    yield _visitor
    assert not _visitor.trouble
