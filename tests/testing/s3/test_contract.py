"""tfenv's own S3 backend, on the fake's endpoint."""

import pytest

from tests.support.servers import s3_options, unique_name
from tfenv import Env
from tfenv.testing import FakeEnv, FileSystemContract

pytestmark = pytest.mark.slow


class TestEndpoint(FileSystemContract):
    @pytest.fixture(scope="class")
    @staticmethod
    def client():
        with FakeEnv(now=1_700_000_000).serve_s3() as server:
            yield Env(storage_options={"s3": s3_options(server.endpoint_url)})

    @pytest.fixture
    def location(self, client):
        root = f"s3://bucket/{unique_name()}"
        client.create_dir(root)
        return client, root
