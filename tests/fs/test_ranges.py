"""What a range costs, and how much memory many large downloads take together."""

import subprocess
import sys

import pytest

from tests.support import azurite
from tests.support.gcs import Front
from tests.support.proxy import Proxy, Reply
from tests.support.servers import gcs_options, s3_options, unique_name
from tests.support.wrappers import watching, wrap
from tfenv import Env, errors
from tfenv.fs import CachingFileSystem

pytestmark = pytest.mark.slow
DATA = bytes(range(256)) * 1000


@pytest.fixture(params=["s3", "gs", "azure"])
def stored(request):
    """An Env, the URL of `DATA`, and the proxy between them."""
    scheme, fixture = request.param[:2], request.getfixturevalue
    if scheme == "gs":
        front = Front(fixture("gcs_endpoint")).__enter__()
        request.addfinalizer(front.__exit__)
        endpoint, options = front.endpoint, gcs_options
    elif scheme == "az":
        endpoint, options = fixture("azurite_endpoint"), azurite.azure_options
    else:
        endpoint, options = fixture("moto_endpoint"), s3_options
    with Proxy(endpoint) as proxy:
        env = Env(storage_options={scheme: options(proxy.endpoint)})
        env.write_file(url := f"{scheme}://bucket/{unique_name()}", DATA)
        proxy.requests.clear()
        proxy.bytes_served = 0
        yield env, url, proxy


def test_a_range_is_one_request_for_just_its_bytes(stored):
    env, url, proxy = stored
    assert env.read_file(url, offset=100_000, length=7) == DATA[100_000:100_007]
    assert env.read_file(url, offset=len(DATA) - 2, length=7) == DATA[-2:]
    assert env.as_fsspec(url[:2]).cat_file(url, start=len(DATA) - 3) == DATA[-3:]
    assert (len(proxy.requests), proxy.bytes_served) == (3, 12)


def test_a_wrong_reply_is_never_taken_for_the_range(stored):
    env, url, proxy = stored
    proxy.on("GET", Reply(200, DATA))
    assert env.read_file(url, offset=5, length=3) == DATA[5:8]
    proxy.on("GET", Reply(206, DATA[5:6], {"Content-Range": f"bytes 5-5/{len(DATA)}"}))
    assert env.read_file(url, offset=5, length=3) == DATA[5:8]
    proxy.on("GET", Reply(206, DATA[:3], {"Content-Range": f"bytes 0-2/{len(DATA)}"}))
    with pytest.raises(errors.InternalError, match="another range"):
        env.read_file(url, offset=5, length=3)


def test_wrappers_and_faults_see_a_range(fake_env):
    fake_env.write_file(url := "s3://bucket/f", DATA)
    fake_env.faults.add("read", url, times=1)
    with pytest.raises(OSError, match=url):
        fake_env.read_file(url, length=1)
    seen = wrap(fake_env, "s3", watching).seen
    wrap(fake_env, "s3", CachingFileSystem)
    assert [fake_env.read_file(url, offset=at, length=1) for at in (1, 2)] == [b"\1", b"\2"]
    assert seen["open_read"] == [url]


SIX_DOWNLOADS = """
import ast, sys
from tfenv import Env

env, url = Env(storage_options={"s3": ast.literal_eval(sys.argv[1])}), sys.argv[2]
env.read_file(url, length=1)
status = lambda name: int(open("/proc/self/status").read().split(name)[1].split()[0])
before = status("VmRSS:")

def download(_):
    with env.open(url, "rb") as file:
        return sum(map(len, iter(lambda: file.read(1 << 16), b"")))

with env.new_thread_pool(6) as pool:
    assert list(pool.map(download, range(6))) == [env.stat(url).length] * 6
print((status("VmHWM:") - before) >> 10)
"""


def test_six_large_downloads_share_their_memory(plain_minio):
    env, url = Env(storage_options={"s3": plain_minio.options()}), f"s3://bucket/{unique_name()}"
    env.write_file(url, bytes(120 << 20))
    command = [sys.executable, "-c", SIX_DOWNLOADS, repr(plain_minio.options()), url]
    print(mebibytes := int(subprocess.check_output(command)))
    env.delete_file(url)
    assert mebibytes < 150
