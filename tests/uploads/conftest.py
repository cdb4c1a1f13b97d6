import pytest
from mock_services import Services


@pytest.fixture
def services(tmp_path):
    with Services(tmp_path) as server:
        yield server
        server.shutdown()
