"""The fake's S3 endpoint beside moto's server, and what sealing costs a test."""

import random
import statistics

from benchmarks.harness import Row, ratio, seconds
from tests.support.servers import moto, s3_client
from tfenv import use_env
from tfenv.testing import FakeEnv

SMALL, BLOCKS = 100, 200


def put_and_get(client, data, times):
    def work():
        for _ in range(times):
            client.put_object(Bucket="bucket", Key="key", Body=data)
            assert len(client.get_object(Bucket="bucket", Key="key")["Body"].read()) == len(data)

    return work


def empty_blocks():
    for _ in range(BLOCKS):
        with use_env(FakeEnv()):
            pass


def rows():
    with moto() as peers_url, FakeEnv().serve_s3() as server:
        clients = s3_client(server.endpoint_url), s3_client(peers_url)
        for name, size, times, target in [
            ("1 KB", 1000, SMALL, 0.6),
            ("100 MiB", 100 << 20, 1, 0.5),
        ]:
            data = random.randbytes(size)
            ours, peer = (put_and_get(client, data, times) for client in clients)
            title = f"boto3 puts and gets {name} on the fake"
            yield ratio(title, ours, "moto's server", peer, at_most=target, items=times, rounds=5)
    import pyarrow.fs  # noqa: F401
    import s3fs  # noqa: F401

    empty_blocks()
    taken = statistics.median(seconds(empty_blocks) for _ in range(5)) / BLOCKS
    detail = "with boto3, s3fs and pyarrow loaded"
    yield Row("making a fake, sealing and unsealing", taken * 1000, "ms", detail, at_most=2)
