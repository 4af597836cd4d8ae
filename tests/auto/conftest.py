import pytest

from .support import Server, start_server


@pytest.fixture(scope="package")
def server():
    with start_server() as process:
        yield Server(process)
