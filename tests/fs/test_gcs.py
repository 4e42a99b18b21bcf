"""What GCS keeps of an object, and how many requests each call takes."""

import gzip
import logging
import math
import threading
import time
from urllib.parse import quote

import pytest

from tests.support.gcs import exchange
from tests.support.gcs_rig import LARGE, SMALL, json_reply, rig
from tests.support.proxy import Reply
from tfenv import errors
from tfenv.fs._clients import cloud
from tfenv.fs._objects import store


@pytest.fixture
def gcs(gcs_endpoint):
    with rig(gcs_endpoint) as made:
        yield made


HEADERS = {
    "cacheControl": "no-store",
    "contentDisposition": "attachment",
    "contentEncoding": "br",
    "contentLanguage": "mi",
    "customTime": "2020-01-01T00:00:00Z",
    "storageClass": "NEARLINE",
}
ATTRIBUTES = {"content_type": "text/csv", "metadata": {"Owner": "Zoë"}}


def append(env, old, new):
    with env.new_appendable_file(old) as file:
        file.append(b"more")
        file.sync()
        file.append(b"and more")
    return old


def rename_folder(env, old, new):
    env.rename_file(old.removesuffix("/f"), new)
    return f"{new}/f"


CHANGES = {
    "copy": lambda env, old, new: env.copy_file(old, new),
    "exclusive copy": lambda env, old, new: env.copy_file(old, new, overwrite=False),
    "watched copy": lambda env, old, new: env.copy_file(old, new, progress=lambda *_: None),
    "rename": lambda env, old, new: env.rename_file(old, new),
    "exclusive rename": lambda env, old, new: env.rename_file(old, new, overwrite=False),
    "rename of the folder": rename_folder,
    "append": append,
}


@pytest.mark.slow
@pytest.mark.parametrize("data", [b"", SMALL, LARGE], ids=len)
@pytest.mark.parametrize("change", CHANGES)
def test_attributes_and_headers_are_kept(gcs, change, data):
    old, new = f"{gcs.url}/f", f"{gcs.url}-new"
    gcs.env.write_file(old, data, **ATTRIBUTES)
    gcs.patch(old, HEADERS)
    result = CHANGES[change](gcs.env, old, new) or new
    assert gcs.described(result).items() >= HEADERS.items()
    info = gcs.env.file_info(result)
    assert {"content_type": info.content_type, "metadata": info.metadata} == ATTRIBUTES
    assert gcs.env.read_file(result).startswith(data)


def test_what_depends_on_the_location_is_kept_only_within_the_bucket(gcs):
    other = gcs.url.rpartition("/")[2]
    body, headers = f'{{"name": "{other}"}}', {"Content-Type": "application/json"}
    exchange(gcs.front.target, "POST", "/storage/v1/b", body, headers)
    gcs.env.write_file(gcs.url, b"data")
    local = {"kmsKeyName": "keys/k/cryptoKeyVersions/3", "storageClass": "REGIONAL"}
    gcs.proxy.on(
        f"GET /storage/v1/b/bucket/o/{other}$", json_reply(gcs.described(gcs.url) | local), 3
    )
    gcs.env.copy_file(gcs.url, f"{gcs.url}-copy")
    gcs.env.copy_file(gcs.url, f"gs://{other}/f")
    with gcs.env.new_appendable_file(gcs.url) as file:
        file.append(b"more")
    within, across, appended = gcs.sent("POST")[1:]
    assert "destinationKmsKeyName=keys/k&" in within
    assert "KeyName" not in across
    assert appended.endswith("&kmsKeyName=keys/k")
    assert gcs.described(f"{gcs.url}-copy")["storageClass"] == "REGIONAL"
    assert gcs.described(f"gs://{other}/f")["storageClass"] == "STANDARD"


@pytest.mark.parametrize("data", [b"", b"\r\n--\r", SMALL], ids=len)
@pytest.mark.parametrize("mode", ["wb", "xb"])
@pytest.mark.parametrize("attributes", [{}, ATTRIBUTES], ids=["plain", "attributes"])
def test_small_write_is_one_request(gcs, attributes, mode, data):
    with gcs.env_with(check_conflicts=False).open(gcs.url, mode, **attributes) as file:
        file.write(data)
    assert len(gcs.proxy.requests) == 1
    assert gcs.env.read_file(gcs.url) == data


def test_checked_write_is_two_requests_once_its_folder_is_known(gcs):
    gcs.env.write_file(f"{gcs.url}/d/a", b"data")
    gcs.proxy.requests.clear()
    gcs.env.write_file(f"{gcs.url}/d/b", b"data")
    assert len(gcs.proxy.requests) == 2


@pytest.mark.slow
def test_listing_gives_attributes_at_one_request_a_page(gcs):
    for number in range(7):
        gcs.rival.write_file(f"{gcs.url}/{number % 2}/{number}", b"data", **ATTRIBUTES)
    gcs.front.page_size = 3
    listed = list(gcs.env.list_files(gcs.url))
    assert (len(gcs.sent("storageLayout")), len(gcs.proxy.requests)) == (1, 1 + 3)
    assert [info.metadata for info in listed] == [ATTRIBUTES["metadata"]] * 7
    assert listed == [gcs.env.file_info(info.path) for info in listed]


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "at_once"), [(None, range(4, 9)), (2, [2])])
def test_directory_is_copied_side_by_side(gcs, batch_size, at_once):
    names = [str(number) for number in range(8)]
    for name in names:
        gcs.rival.write_file(f"{gcs.url}/{name}", name.encode())
    meeting = Meeting(min(at_once))
    gcs.proxy.on("rewriteTo", meeting.join, times=math.inf)
    gcs.env_with(batch_size=batch_size).rename_file(gcs.url, gcs.url + "-new")
    assert meeting.most in at_once
    assert [gcs.env.read_file(f"{gcs.url}-new/{name}").decode() for name in names] == names
    assert not gcs.env.file_exists(gcs.url)


class Meeting:
    """Holds requests up until `count` have come, and a little longer to see if more follow."""

    def __init__(self, count):
        self.barrier, self.present, self.most = threading.Barrier(count), [], 0

    def join(self):
        self.present.append(None)
        self.barrier.wait(10)
        time.sleep(0.05)
        self.most = max(self.most, len(self.present))
        self.present.pop()


def test_copy_that_takes_several_calls(gcs):
    gcs.env.write_file(gcs.url, b"data")
    large = gcs.described(gcs.url) | {"size": str(1 << 30)}
    gcs.proxy.on("GET /storage", json_reply(large))
    gcs.proxy.on("rewriteTo", json_reply({"totalBytesRewritten": "5", "rewriteToken": "next"}))
    seen = []
    gcs.env.copy_file(gcs.url, gcs.url + "-new", progress=lambda done, total: seen.append(done))
    assert seen == [5, 1 << 30]
    assert ["rewriteToken=next" in each for each in gcs.sent("rewriteTo")] == [False, True]
    assert gcs.env.read_file(gcs.url + "-new") == b"data"


@pytest.fixture
def small_ranges(monkeypatch):
    monkeypatch.setattr(cloud, "_LARGEST_SINGLE_READ", 200_000)
    for module in (cloud, store):
        monkeypatch.setattr(module, "CHUNK_BYTES", 200_000)


@pytest.mark.parametrize("consistency", ["none", "md5"])
def test_large_object_is_read_by_ranges_of_one_version(gcs, small_ranges, consistency):
    env = gcs.env_with(consistency=consistency)
    gcs.rival.write_file(gcs.url, LARGE)
    assert env.read_file(gcs.url) == LARGE
    assert (len(gcs.proxy.requests), len(gcs.sent("generation="))) == (4, 3)
    gcs.proxy.on("generation=", lambda: gcs.rival.write_file(gcs.url, LARGE[::-1]))
    assert env.read_file(gcs.url) == LARGE[::-1]


def test_damage_in_a_later_range_is_found(gcs, small_ranges):
    gcs.rival.write_file(gcs.url, bytes(400_000))
    gcs.proxy.on("generation=", Reply(206, b"\1" * 200_000))
    with pytest.raises(errors.DataLossError):
        gcs.env_with(consistency="crc32c").read_file(gcs.url)


@pytest.mark.parametrize("consistency", ["none", "md5"])
def test_gzip_encoded_object_gives_its_stored_bytes(gcs, consistency):
    env, stored = gcs.env_with(consistency=consistency), gzip.compress(b"text" * 1000)
    env.write_file(gcs.url, stored)
    gcs.patch(gcs.url, {"contentEncoding": "gzip"})
    assert env.read_file(gcs.url) == stored
    assert env.stat(gcs.url).length == len(stored)
    with env.new_random_access_file(gcs.url) as file:
        assert file.read(3, 10) == stored[3:13]
        gcs.proxy.on("download", Reply(200, stored, {"Content-Encoding": "gzip"}))
        assert file.read(20, 5) == stored[20:25]


def test_compression_for_the_journey_is_undone(gcs):
    headers = {"Content-Encoding": "gzip", "X-Goog-Stored-Content-Encoding": "identity"}
    gcs.proxy.on("download", Reply(200, gzip.compress(b"text"), headers))
    assert gcs.env.read_file(gcs.url) == b"text"


def test_every_request_is_logged_by_its_object(gcs, caplog):
    with caplog.at_level(logging.DEBUG, "tfenv"):
        gcs.env.write_file(gcs.url, LARGE)
        gcs.env.read_file(gcs.url)
        gcs.env.rename_file(gcs.url, gcs.url + "-new")
    lines = [record.getMessage() for record in caplog.records if record.name == "tfenv"]
    assert len(lines) == len(gcs.proxy.requests)
    assert all(f" '{gcs.url}" in line and "upload_id" not in line for line in lines[1:])
    assert any(line.startswith(f"download '{gcs.url}': {len(LARGE)} bytes") for line in lines)


def put_exactly(gcs, suffix, data):
    key = quote(gcs.url.rpartition("/")[2] + suffix, safe="")
    address = f"/upload/storage/v1/b/bucket/o?uploadType=media&name={key}"
    assert exchange(gcs.front.endpoint, "POST", address, data).status == 200


def test_file_and_directory_of_one_name(gcs):
    put_exactly(gcs, "/p", b"file")
    put_exactly(gcs, "/p/f", b"below")
    assert [files for _, _, files in gcs.env.walk(gcs.url)] == [["p"], ["f"]]
    gcs.env.delete_recursively(f"{gcs.url}/p/")
    assert [info.path for info in gcs.env.list_files(gcs.url)] == [f"{gcs.url}/p"]


def test_key_with_two_slashes_is_not_taken_for_another(gcs):
    put_exactly(gcs, "//x", b"longer")
    put_exactly(gcs, "/x", b"one")
    # The emulator describes the two apart, but keeps one content for both.
    assert gcs.env.stat(f"{gcs.url}//x").length == len(b"longer")
    gcs.env.delete_file(f"{gcs.url}//x")
    assert [info.path for info in gcs.env.list_files(gcs.url)] == [f"{gcs.url}/x"]


@pytest.mark.slow
def test_lines_of_a_text_take_few_requests(gcs):
    gcs.rival.write_file(gcs.url, b"a line of text.\n" * (1 << 16))
    counts = []
    for mode in ("r", "rb"):
        gcs.proxy.requests.clear()
        with gcs.env.open(gcs.url, mode) as file:
            assert sum(1 for _ in file) == 1 << 16
        counts.append(len(gcs.proxy.requests))
    assert counts[0] <= counts[1] < 8
