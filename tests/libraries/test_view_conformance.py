"""fsspec's own conformance suite, on the view."""

import pytest
from fsspec.tests import abstract

from tests.support.places import new_place


class TestView(
    abstract.AbstractCopyTests,
    abstract.AbstractGetTests,
    abstract.AbstractPutTests,
    abstract.AbstractOpenTests,
    abstract.AbstractPipeTests,
    abstract.AbstractFixtures,
):
    @pytest.fixture(
        params=[
            "local",
            pytest.param("s3", marks=pytest.mark.slow),
            "fake",
            "fake-s3",
            "fake-sftp",
            "memory",
        ]
    )
    def place(self, request):
        return new_place(request, request.param)

    @pytest.fixture
    def fs(self, place):
        env, root = place
        return env.as_fsspec(root.partition("://")[0] if "://" in root else "file")

    @pytest.fixture
    def fs_path(self, fs, place):
        return fs._strip_protocol(place[1])
