"""Azurite, Microsoft's emulator of Azure Blob Storage, on loopback."""

import base64
import contextlib
import os
import random
import shutil
import tempfile
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.proxy import Proxy, Reply
from tests.support.servers import free_port, is_listening, running, unique_name
from tfenv import Env

ACCOUNT = "tests"
KEY = base64.b64encode(b"a dummy key for the tests").decode()
CONTAINER = "bucket"
BLOCK = 64 << 10
LARGE = random.Random(0).randbytes(3 * BLOCK + 1)


def connection_string(endpoint, secret=f"AccountKey={KEY}"):
    return f"AccountName={ACCOUNT};{secret};BlobEndpoint={endpoint}/{ACCOUNT}"


def azure_options(endpoint, **more):
    return {"connection_string": connection_string(endpoint), **more}


def azure_client(endpoint, **more):
    """A second client, for the whole account, whose requests share no code with tfenv's."""
    from azure.storage.blob import BlobServiceClient

    return BlobServiceClient.from_connection_string(connection_string(endpoint), **more)


def sas_token(permission, *, blob=None, hours=1):
    """Sign a token for the container, or for one blob. `permission` has letters of `racwdl`."""
    from azure.storage.blob import generate_blob_sas, generate_container_sas

    terms = {"account_key": KEY, "permission": permission}
    terms["expiry"] = datetime.now(UTC) + timedelta(hours=hours)
    if blob:
        return generate_blob_sas(ACCOUNT, CONTAINER, blob, **terms)
    return generate_container_sas(ACCOUNT, CONTAINER, **terms)


@contextlib.contextmanager
def azurite(*, certificates=None):
    """Yield the endpoint of a server with the container `bucket`, or skip if there is no Azurite.

    Given a folder with `server.pem` and `ca.pem`, it serves HTTPS and accepts bearer tokens.
    """
    if not (program := shutil.which("azurite-blob")):
        pytest.skip("Azurite (azurite-blob) is not on PATH")
    port, trust, variables = free_port(), {}, [f"AZURITE_ACCOUNTS={ACCOUNT}:{KEY};two:{KEY}"]
    endpoint = f"http{'s' * bool(certificates)}://127.0.0.1:{port}"
    flags = ["--blobHost", "127.0.0.1", "--blobPort", port, "--disableTelemetry", "--silent"]
    if certificates:
        pem = certificates / "server.pem"
        flags += ["--oauth", "basic", "--cert", pem, "--key", pem]
        trust = {"connection_verify": os.fspath(certificates / "ca.pem")}
        # It checks the SAS of a copy's source with a request to itself.
        variables.append(f"NODE_EXTRA_CA_CERTS={certificates / 'ca.pem'}")
    with tempfile.TemporaryDirectory() as folder:
        flags += ["--skipApiVersionCheck", "--location", folder]
        with running(["env", *variables, program, *flags], lambda: is_listening(port)):
            with azure_client(endpoint, **trust) as client:
                client.create_container(CONTAINER)
            yield endpoint


def failure(status, code, **headers):
    """A reply for the proxy to give, shaped like the service's errors."""
    body = f"<Error><Code>{code}</Code><Message>Some words.\nRequestId:1</Message></Error>"
    return Reply(status, body.encode(), {"x-ms-error-code": code, **headers})


class OnAzurite:
    """The fixtures of a class of tests that share one server."""

    @pytest.fixture(scope="class")
    @staticmethod
    def endpoint():
        with azurite() as address:
            yield address

    @pytest.fixture
    def proxy(self, endpoint):
        with Proxy(endpoint) as server:
            yield server

    @pytest.fixture
    def env(self, proxy):
        """An Env that goes through the proxy, and sends blocks of `BLOCK` bytes."""
        return Env(storage_options={"az": azure_options(proxy.endpoint, blocksize=BLOCK)})

    @pytest.fixture
    def rival(self, endpoint):
        """An Env that goes straight to the server."""
        return Env(storage_options={"az": azure_options(endpoint, blocksize=BLOCK)})

    @pytest.fixture
    def container(self, endpoint):
        with azure_client(endpoint) as client:
            yield client.get_container_client(CONTAINER)

    @pytest.fixture
    def key(self):
        return unique_name()

    @pytest.fixture
    def url(self, key):
        return f"az://{CONTAINER}/{key}"
