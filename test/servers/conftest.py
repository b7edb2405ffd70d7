import pytest


@pytest.fixture(autouse=True, scope="session")
def live_servers():
    from support.servers import LIVE

    with LIVE:
        yield
