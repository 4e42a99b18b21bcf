"""Reading web files: the replies that RFC 9110 allows to a range, and versions."""

import gzip
import random

import pytest

from tests.support.proxy import Reply
from tests.support.website import HTML, Website, file, part
from tfenv import Env, errors
from tfenv.fs import CachingFileSystem, FileInfo

pytestmark = pytest.mark.usefixtures("no_collector_pauses")

DATA, OTHER = (random.Random(seed).randbytes(1000) for seed in (1, 2))
SECONDS = 1_700_000_000
DATE = {"Last-Modified": "Tue, 14 Nov 2023 22:13:20 GMT"}
LATER = {"Last-Modified": "Tue, 14 Nov 2023 22:13:21 GMT"}
TAG = {"ETag": '"one"'}


@pytest.fixture
def site():
    with Website() as site:
        yield site


def open_reader(site, answer, deadline=60):
    site.answer = answer
    env = Env(storage_options={"http": {"deadline": deadline}})
    return env.new_random_access_file(f"{site.url}/f")


@pytest.mark.parametrize(
    "reply",
    [
        Reply(200, DATA, TAG | DATE),
        Reply(200, DATA, {"ETag": 'W/"one"'}),
        Reply(200, DATA, TAG | LATER),
        Reply(200, [DATA], DATE),
        part(DATA, 500, 503, TAG),
        part(DATA, 256, 768, TAG),
        part(DATA, 500, 510, TAG, total="*"),
    ],
    ids=["whole", "weak tag", "touched", "no length", "short", "wide", "no total"],
)
def test_other_replies_to_a_range(site, reply):
    reader = open_reader(site, file(DATA, TAG | DATE))
    site.first = [reply]
    assert (reader.read(500, 10), reader.read(990, 20)) == (DATA[500:510], DATA[990:])


def test_server_that_limits_every_reply(site):
    reader = open_reader(site, file(DATA, TAG, at_most=300))
    assert (reader.read(50, 2000), len(site.paths)) == (DATA[50:], 5)
    site.first = [part(DATA, 0, 300, TAG)]
    assert Env().read_file(f"{site.url}/f") == DATA


def test_one_whole_reply_does_not_end_the_use_of_ranges(site):
    site.first = [Reply(200, DATA, TAG | {"Accept-Ranges": "bytes"}), Reply(200, DATA, TAG)]
    reader = open_reader(site, file(DATA, TAG))
    assert reader.read(10, 2) + reader.read(20, 2) == DATA[10:12] + DATA[20:22]
    assert site.headers[-1]["Range"] == "bytes=20-21"


@pytest.mark.parametrize(("offer", "requests"), [({}, 1), ({"Accept-Ranges": "bytes"}, 7)])
def test_server_that_ignores_ranges_is_not_asked_again_and_again(site, offer, requests):
    reader = open_reader(site, Reply(200, DATA, TAG | offer))
    assert b"".join(reader.read(start, 10) for start in range(400, 1000, 10)) == DATA[400:]
    assert len(site.paths) <= requests


@pytest.mark.parametrize("is_midway", [False, True])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (TAG | DATE, file(OTHER, {"ETag": '"two"'} | DATE)),
        (TAG, Reply(200, OTHER, {"ETag": '"two"'})),
        (TAG, Reply(200, OTHER)),
        (TAG, Reply(200, DATA, TAG | {"Content-Encoding": "gzip"})),
        (DATE, file(OTHER, LATER)),
        (DATE, Reply(200, [OTHER], LATER)),
        ({}, file(OTHER + b"!")),
        ({}, Reply(200, [OTHER + b"!"])),
        ({}, file(b"short")),
    ],
)
def test_versions_are_never_mixed(site, before, after, is_midway):
    reader = open_reader(site, file(DATA, before))
    site.first, site.answer = [part(DATA, 500, 503, before)] * is_midway, after
    for _ in range(2):
        with pytest.raises(errors.AbortedError):
            reader.read(500, 10)


@pytest.mark.slow
@pytest.mark.parametrize(
    "reply", [part(DATA, 501, 511, TAG), part(DATA, 0, 10, TAG), Reply(206, DATA[:10], TAG)]
)
def test_wrong_part_is_never_returned(site, reply):
    reader = open_reader(site, file(DATA, TAG), deadline=2)
    site.answer = reply
    with pytest.raises(errors.UnavailableError, match=r"lacks byte 500|did not say which"):
        reader.read(500, 10)


def test_file_of_unstated_length(site):
    site.answer = lambda request: part(DATA, 0, 1, {}, "*") if request.span else Reply(200, [DATA])
    assert Env().stat(f"{site.url}/f").length == 1000
    assert Env().new_random_access_file(f"{site.url}/f").read(998, 5) == DATA[998:]


def test_gzip_encoded_file_gives_its_stored_bytes(site):
    env, url, stored = Env(), f"{site.url}/f", gzip.compress(b"text " * 1000)
    site.answer = file(stored, {"Content-Encoding": "gzip"})
    assert (env.read_file(url), env.stat(url).length) == (stored, len(stored))
    with env.open(url, "rb") as raw, gzip.open(raw) as unpacked:
        assert unpacked.read() == b"text " * 1000


@pytest.mark.parametrize("mode", ["r", "rb"])
def test_lines_take_a_handful_of_requests(site, mode):
    site.answer = file((b"x" * 63 + b"\n") * (1 << 14), TAG)
    with Env().open(f"{site.url}/f", mode) as lines:
        assert sum(len(line) == 64 for line in lines) == 1 << 14
    assert len(site.paths) <= 4


@pytest.mark.parametrize("data", [DATA, b""], ids=["full", "empty"])
def test_file_info(site, data):
    url, kind = f"{site.url}/f", "text/csv; charset=utf-8"
    site.answer = file(data, TAG | DATE | {"Content-Type": kind})
    assert Env().file_info(url) == FileInfo(url, len(data), SECONDS * 10**9, False, '"one"', kind)
    site.answer = file(data, {"Last-Modified": "Tue, 14 Nov 99999 22:13:20 GMT"})
    assert Env().file_info(url) == FileInfo(url, len(data), None, False)


def test_file_info_of_a_directory(site):
    site.answer = Reply(200, [b"<p>"], HTML | TAG)
    assert Env().file_info(f"{site.url}/d/") == FileInfo(f"{site.url}/d/", 0, None, True)


@pytest.mark.parametrize(
    ("tag", "is_version"),
    [
        ('"9b2cf535f27731c974343645a3985328"', True),
        (f'"{SECONDS * 10**9 + 5:x}-3e8"', True),
        (f'"{SECONDS * 10**9:x}-3e8"', False),
        (f'"3e8-{SECONDS * 10**6:x}"', False),
        (f'"{SECONDS:x}-3e8"', False),
        (f'"1000-{SECONDS}"', False),
        ('W/"one"', False),
    ],
)
def test_only_a_tag_that_follows_the_content_is_a_version(site, tag, is_version):
    site.answer = file(DATA, DATE | {"ETag": tag})
    assert Env().file_info(f"{site.url}/f").version == (tag if is_version else None)


def test_cache_never_reads_behind_a_version_that_it_gave(site):
    env, url = Env(), f"{site.url}/f"
    env.register_file_system("http", CachingFileSystem(env.get_file_system("http"), max_age=600))
    site.answer = file(DATA, TAG)
    assert (env.read_file(url), env.file_info(url).version) == (DATA, '"one"')
    assert (env.read_file(url), len(site.paths)) == (DATA, 3)
    site.answer = file(OTHER, {"ETag": '"two"'})
    assert (env.file_info(url).version, env.read_file(url)) == ('"two"', OTHER)
