import pytest
from support.browser import chromium, open_page


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with open_page(browser, viewport={"width": 1200, "height": 700}) as page:
        yield page


@pytest.fixture(autouse=True)
def secret_file(monkeypatch, tmp_path_factory):
    """Every test has its own secret, and with that its own usual port."""
    folder = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    return folder / "framelane" / "viewer-secret"
