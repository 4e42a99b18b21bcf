"""Real servers on loopback. Each context manager yields once its server answers."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from http.client import HTTPConnection
from pathlib import Path

import psutil

# Without these, cloud clients look for credentials at metadata addresses.
OFFLINE_SWITCHES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "GCSFS_NO_TELEMETRY": "1",
    "NO_GCE_CHECK": "true",
}
KEY, SECRET = "test", "testtest"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


@contextlib.contextmanager
def running(command, is_ready):
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
        try:
            for _ in range(1200):
                if is_ready() or process.poll() is not None:
                    break
                time.sleep(0.1)
            log.seek(0)
            assert is_ready(), log.read()[-3000:].decode(errors="replace")
            yield process
        finally:
            process.kill()
            process.wait()


def s3_options(endpoint, **more):
    return {"endpoint_url": endpoint, "key": KEY, "secret": SECRET, **more}


def s3_client(endpoint, **more):
    """A second client, which shares no code with tfenv's."""
    import botocore.session

    return botocore.session.get_session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=endpoint,
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        **more,
    )


def put_empty_objects(endpoint, folder, names):
    """Make many objects, several times as fast as a full client can."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    signer = S3SigV4Auth(Credentials(KEY, SECRET), "s3", "us-east-1")
    with contextlib.closing(HTTPConnection(endpoint.removeprefix("http://"))) as connection:
        for name in names:
            path = f"/{folder.removeprefix('s3://')}/{name}"
            request = AWSRequest("PUT", endpoint + path)
            signer.add_auth(request)
            connection.request("PUT", path, b"", dict(request.headers))
            with connection.getresponse() as response:
                assert response.status == 200, response.read()
                response.read()


def unique_name():
    return f"t{uuid.uuid4().hex[:12]}"


@contextlib.contextmanager
def moto():
    """Yield the endpoint of an S3 emulator with the bucket `bucket`."""
    port = free_port()
    script = Path(__file__).with_name("moto_server.py")
    command = [sys.executable, "-P", script, "-H", "127.0.0.1", "-p", port]
    with running(command, lambda: is_listening(port)):
        s3_client(f"http://127.0.0.1:{port}").create_bucket(Bucket="bucket")
        yield f"http://127.0.0.1:{port}"


def _seaweed_ports():
    """Four ports below the ephemeral range, each also free 10000 higher for gRPC."""
    first = 10_000 + os.getpid() % 2000 * 4
    while any(is_listening(first + i + grpc) for i in range(4) for grpc in (0, 10_000)):
        first += 4
    return range(first, first + 4)


@contextlib.contextmanager
def seaweedfs():
    """Yield the endpoint of a real S3 server with the bucket `bucket`."""
    # Now and then its master starts in an endless loop, which takes a whole core from the tests.
    for attempts_left in reversed(range(3)):
        with _one_seaweedfs() as (process, endpoint):
            if not attempts_left or psutil.Process(process.pid).cpu_percent(interval=1) < 30:
                yield endpoint
                return


@contextlib.contextmanager
def _one_seaweedfs():
    master, volume, filer, s3 = _seaweed_ports()
    endpoint = f"http://127.0.0.1:{s3}"
    with tempfile.TemporaryDirectory() as folder:
        user = {
            "name": "test",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin", "Read", "Write", "List", "Tagging"],
        }
        Path(folder, "s3.json").write_text(json.dumps({"identities": [user]}))
        flags = f"""-dir={folder} -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false
            -master.port={master} -volume.port={volume} -filer -filer.port={filer} -s3 -s3.port={s3}
            -s3.port.iceberg=0 -s3.config={folder}/s3.json -s3.allowDeleteBucketNotEmpty=false
            -master.volumeSizeLimitMB=512 -volume.max=200
            -filer.localSocket={folder}/f.sock -s3.localSocket={folder}/s.sock"""
        command = [shutil.which("weed"), "server", *flags.split()]
        with running(command, lambda: is_listening(s3)) as process:
            client = s3_client(endpoint)
            client.create_bucket(Bucket="bucket")
            for _ in range(2):  # An early write waits some 13 s for the first volumes.
                client.put_object(Bucket="bucket", Key="warm-up", Body=b"data")
            yield process, endpoint


def gcs_options(endpoint, **more):
    return {"token": "anon", "project": "test", "endpoint_url": endpoint, **more}


@contextlib.contextmanager
def gcs_emulator():
    """Yield the endpoint of a GCS emulator with the bucket `bucket`."""
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    flags = ["start", "-H", "127.0.0.1", "--port", port, "--in-memory", "-q"]
    with running(
        [sys.executable, "-m", "gcp_storage_emulator", *flags], lambda: is_listening(port)
    ):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{endpoint}/storage/v1/b", b'{"name":"bucket"}', headers)
        urllib.request.urlopen(request).close()
        yield endpoint


@contextlib.contextmanager
def sftp(folder):
    """Serve `folder`/files. Yield the client's options, which trust the server's key."""
    port = free_port()
    Path(folder, "files").mkdir()
    script = Path(__file__).with_name("sftp_server.py")
    with running([sys.executable, script, folder, port], lambda: is_listening(port)):
        yield {
            "host": "127.0.0.1",
            "port": port,
            "username": "test",
            "password": "s3cret/word",
            "allow_agent": False,
            "look_for_keys": False,
            "known_hosts": str(Path(folder, "known_hosts")),
        }


@contextlib.contextmanager
def http(folder, *, ranges):
    """Yield the address of a web server for `folder`. Python's own ignores ranges."""
    port = free_port()
    if ranges:
        command = [sys.executable, Path(__file__).with_name("range_server.py"), folder, port]
    else:
        command = [sys.executable, "-m", "http.server", "-b", "127.0.0.1", "-d", folder, port]
    with running(command, lambda: is_listening(port)):
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def slow_link(endpoint, *, round_trip=0, upload_rate=0):
    """Yield an endpoint that leads to this one, with a delay in seconds or a rate in bytes."""
    port, (host, _, target) = free_port(), endpoint.rpartition(":")
    script = Path(__file__).with_name("slow_link.py")
    command = [sys.executable, script, port, target, round_trip, upload_rate]
    with running(command, lambda: is_listening(port)):
        yield f"{host}:{port}"
