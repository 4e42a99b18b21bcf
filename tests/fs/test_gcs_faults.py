"""GCS behind a proxy that fails, with rivals, and with credentials that allow little."""

import math

import pytest

from tests.support.gcs_rig import LARGE, SMALL, json_reply, on_last_request, rig
from tests.support.proxy import LoseReply, Reply
from tfenv import errors


@pytest.fixture
def gcs(gcs_endpoint):
    with rig(gcs_endpoint) as made:
        yield made


both_sizes = pytest.mark.parametrize("data", [SMALL, LARGE], ids=["small", "large"])


def write(env, url, mode, data):
    with env.open(url, mode) as file:
        file.write(data)


@pytest.mark.parametrize("chunk", [0, 1, 2])
@pytest.mark.parametrize("action", [503, "cut request", "lose reply"])
def test_upload_resumes(gcs, action, chunk):
    gcs.proxy.on("PUT", None, times=chunk)
    gcs.proxy.on("PUT", action)
    gcs.env.write_file(gcs.url, LARGE)
    assert gcs.env.read_file(gcs.url) == LARGE
    # The repeat asks what has arrived, where aiohttp by itself would send the chunk again.
    ranges = [each.headers["Content-Range"] for each in gcs.proxy.received if "PUT" in each.request]
    assert sum(each.startswith("bytes */") for each in ranges) == 1


def test_failed_upload_keeps_the_old_object(gcs):
    gcs.env.write_file(gcs.url, b"old")
    gcs.proxy.on("PUT", None)
    gcs.proxy.on("PUT", 403)
    with pytest.raises(errors.PermissionDeniedError):
        gcs.env.write_file(gcs.url, LARGE)
    assert gcs.proxy.requests[-1].startswith("DELETE /upload")
    assert gcs.env.read_file(gcs.url) == b"old"


@pytest.mark.parametrize("mode", ["wb", "xb"])
@pytest.mark.parametrize("chunk", [1, 2])
def test_expired_session_is_no_missing_file_and_no_taken_name(gcs, mode, chunk):
    gcs.proxy.on("PUT", None, times=chunk)
    gcs.proxy.on("PUT", 410)
    with pytest.raises(errors.AbortedError, match="write it again"):
        write(gcs.env, gcs.url, mode, LARGE)


@both_sizes
@pytest.mark.parametrize("mode", ["xb", "ab"])
def test_lost_reply_is_no_conflict_with_ones_own_write(gcs, mode, data):
    before = b"old" if mode == "ab" else b""
    if before:
        gcs.rival.write_file(gcs.url, before)
    on_last_request(gcs.proxy, data, "lose reply")
    write(gcs.env, gcs.url, mode, data)
    assert gcs.rival.read_file(gcs.url) == before + data
    assert gcs.rival.file_info(gcs.url).metadata == {}


@both_sizes
def test_repeated_create_still_loses_to_a_rival(gcs, data):
    on_last_request(gcs.proxy, data, lambda: gcs.rival.write_file(gcs.url, data) or "lose reply")
    with pytest.raises(errors.AlreadyExistsError):
        write(gcs.env, gcs.url, "xb", data)


@pytest.mark.slow
def test_append_that_a_rival_builds_on_is_not_reported_as_undone(gcs):
    gcs.rival.write_file(gcs.url, b"0")
    gcs.proxy.on("POST", LoseReply(lambda: write(gcs.rival, gcs.url, "ab", b"B")))
    with pytest.raises(errors.UnknownError, match="outcome is unknown"):
        write(gcs.env, gcs.url, "ab", b"A")
    assert gcs.rival.read_file(gcs.url) == b"0AB"


@pytest.mark.slow
def test_session_tells_that_an_append_landed_before_a_rivals(gcs):
    gcs.rival.write_file(gcs.url, b"0")
    on_last_request(gcs.proxy, LARGE, LoseReply(lambda: write(gcs.rival, gcs.url, "ab", b"B")))
    write(gcs.env, gcs.url, "ab", LARGE)
    assert gcs.rival.read_file(gcs.url) == b"0" + LARGE + b"B"


@pytest.mark.parametrize(
    ("data", "moment"),
    [(SMALL, "POST"), (LARGE, "POST"), (LARGE, "PUT")],
    ids=["small", "at-the-start", "later"],
)
def test_server_checks_the_version(gcs, data, moment):
    gcs.rival.write_file(gcs.url, b"old")
    version = gcs.env.file_info(gcs.url).version
    gcs.proxy.on(moment, lambda: gcs.rival.write_file(gcs.url, b"rival"))
    with pytest.raises(errors.AbortedError, match="changed by another client"):
        gcs.env.write_file(gcs.url, data, if_version=version)
    assert gcs.rival.read_file(gcs.url) == b"rival"


@pytest.mark.slow
def test_lost_reply_to_a_copy_is_no_conflict_with_itself(gcs):
    write(gcs.env, gcs.url, "xb", b"data")
    gcs.proxy.on("rewriteTo", "lose reply")
    gcs.env.rename_file(gcs.url, gcs.url + "-new", overwrite=False)
    assert len(gcs.sent("rewriteTo")) == 2
    assert gcs.rival.read_file(gcs.url + "-new") == b"data"
    assert not gcs.rival.file_exists(gcs.url)


def test_copy_loses_to_a_rival_at_either_end(gcs):
    gcs.rival.write_file(gcs.url, b"data")
    gcs.proxy.on("rewriteTo", lambda: gcs.rival.write_file(gcs.url + "-a", b"rival"))
    with pytest.raises(errors.AlreadyExistsError):
        gcs.env.copy_file(gcs.url, gcs.url + "-a", overwrite=False)
    assert gcs.rival.read_file(gcs.url + "-a") == b"rival"
    gcs.proxy.on("rewriteTo", lambda: gcs.rival.write_file(gcs.url, b"rival"))
    with pytest.raises(errors.AbortedError):
        gcs.env.copy_file(gcs.url, gcs.url + "-b", overwrite=False)


def test_copy_to_a_missing_bucket_does_not_blame_the_source(gcs):
    gcs.rival.write_file(gcs.url, b"data")
    with pytest.raises(errors.NotFoundError):
        gcs.env_with(check_conflicts=False).copy_file(gcs.url, "gs://absent/f")


@pytest.mark.parametrize("below", ["", "/f"], ids=["file", "directory"])
def test_rename_keeps_what_a_rival_wrote_just_before_the_deletion(gcs, below):
    gcs.rival.write_file(gcs.url + below, b"old")
    gcs.proxy.on("DELETE .*ifGeneration", lambda: gcs.rival.write_file(gcs.url + below, b"rival"))
    with pytest.raises(errors.AbortedError):
        gcs.env.rename_file(gcs.url, gcs.url + "-new")
    assert gcs.rival.read_file(gcs.url + below) == b"rival"


def test_retry_after_is_obeyed(gcs):
    gcs.proxy.on("", Reply(429, headers={"Retry-After": "3600"}))
    with pytest.raises(errors.UnavailableError, match=r"retry after 3600 s.*attempts: 1"):
        gcs.env.read_file(gcs.url)


def test_listing_that_repeats_its_token(gcs):
    gcs.proxy.on("prefix=", json_reply({"nextPageToken": "again"}), times=math.inf)
    with pytest.raises(errors.InternalError, match="repeated a token"):
        list(gcs.env.list_files(gcs.url))


def test_empty_object_without_a_size(gcs):
    item = {"name": "d/f", "generation": "7", "updated": "2026-01-02T03:04:05.678Z"}
    gcs.proxy.on("prefix=", json_reply({"items": [item]}))
    gcs.proxy.on("o/d%2Ff", json_reply(item))
    (listed,) = gcs.env.list_files("gs://bucket/d")
    assert listed == gcs.env.file_info("gs://bucket/d/f")
    assert (listed.length, listed.version) == (0, "7")


@pytest.mark.parametrize("body", [b"<html>Sign in</html>", b"[]", b'{"name": "f"}'])
def test_reply_that_is_not_from_gcs(gcs, body):
    gcs.proxy.on("", Reply(200, body))
    with pytest.raises(errors.InternalError, match="not one of GCS's"):
        gcs.env.stat(gcs.url)


def test_redirection_is_not_content(gcs):
    gcs.proxy.on("download", Reply(308, b"Moved"))
    with pytest.raises(errors.InvalidArgumentError, match="HTTP 308"):
        gcs.env.read_file(gcs.url)


def test_refusal_is_not_absence(gcs):
    gcs.proxy.on("", 403, times=math.inf)
    for call in (gcs.env.file_exists, gcs.env.is_directory, lambda top: list(gcs.env.walk(top))):
        with pytest.raises(errors.PermissionDeniedError):
            call(gcs.url)


@both_sizes
@pytest.mark.parametrize("mode", ["wb", "xb", "ab"])
def test_credentials_that_may_only_create(gcs, mode, data):
    gcs.proxy.on("GET", 403, times=math.inf)
    write(gcs.env, f"{gcs.url}/d/f", mode, data)
    assert gcs.rival.read_file(f"{gcs.url}/d/f") == data


@pytest.mark.slow
@pytest.mark.parametrize("data", [b"", SMALL], ids=len)
def test_lost_reply_when_the_object_cannot_be_read_back(gcs, data):
    gcs.proxy.on("GET", 403, times=math.inf)
    gcs.proxy.on("PUT|multipart", "lose reply")
    write(gcs.env, gcs.url, "xb", data)
    assert gcs.rival.read_file(gcs.url) == data
    with pytest.raises(errors.AlreadyExistsError):
        write(gcs.env, gcs.url, "xb", data)
    # Without the checks, nothing has shown beforehand that a session is needed.
    gcs.proxy.on("multipart", "lose reply")
    with pytest.raises(errors.UnknownError, match="outcome is unknown"):
        write(gcs.env_with(check_conflicts=False), gcs.url + "-2", "xb", data)


def test_refusal_to_replace_ones_own_write_is_not_reported_as_undone(gcs):
    gcs.proxy.on("POST", "lose reply")
    gcs.proxy.on("POST", 403)
    with pytest.raises(errors.UnknownError, match="outcome is unknown"):
        gcs.env.write_file(gcs.url, b"data")


@pytest.mark.slow
def test_credentials_that_may_not_list(gcs):
    """GCS then refuses to say that an object is missing."""
    key = gcs.url.rpartition("/")[2]
    gcs.rival.write_file(gcs.url, b"data")
    gcs.proxy.on(f"GET .*(prefix=|/o/{key}-)", 403, times=math.inf)
    with gcs.env.open(gcs.url, "rb") as file:
        assert file.read() == gcs.env.read_file(gcs.url) == b"data"
    gcs.env.copy_file(gcs.url, gcs.url + "-a", overwrite=False)
    gcs.env.rename_file(gcs.url, gcs.url + "-b")
    assert [gcs.rival.read_file(gcs.url + end) for end in ("-a", "-b")] == [b"data"] * 2
    assert not gcs.rival.file_exists(gcs.url)


def test_credentials_for_one_folder(gcs):
    key = gcs.url.rpartition("/")[2]
    gcs.proxy.on(f"^(?!.*{key}(%2F|/)me(%2F|/))", 403, times=math.inf)
    gcs.env.recursively_create_dir(f"{gcs.url}/me")
    gcs.env.write_file(f"{gcs.url}/me/f", b"data")
    assert gcs.env.is_directory(f"{gcs.url}/me")
    assert gcs.env.get_children(f"{gcs.url}/me") == ["f"]
    assert gcs.proxy.fired


def test_a_refusal_with_no_token_to_renew_is_final(gcs):
    gcs.proxy.on("", json_reply({"error": {"message": "Invalid Credentials"}}, 401))
    with pytest.raises(errors.UnauthenticatedError, match="Invalid Credentials"):
        gcs.env.stat(gcs.url)


def test_appenders_that_race_to_create(gcs):
    gcs.proxy.on("POST", lambda: write(gcs.rival, gcs.url, "ab", b"B"))
    with pytest.raises(errors.AbortedError):
        write(gcs.env, gcs.url, "ab", b"A")
    assert gcs.rival.read_file(gcs.url) == b"B"


@both_sizes
@pytest.mark.parametrize("mode", ["wb", "xb", "ab"])
def test_an_organizations_policy_is_no_conflict(gcs, mode, data):
    words = "Request violates constraint 'constraints/gcp.restrictNonCmekServices'"
    error = {"code": 412, "message": words, "errors": [{"reason": "conditionNotMet"}]}
    gcs.proxy.on("POST", json_reply({"error": error}, 412), times=math.inf)
    with pytest.raises(errors.FailedPreconditionError, match="restrictNonCmekServices"):
        write(gcs.env, gcs.url, mode, data)


@pytest.mark.parametrize("page_size", [1, 1000])
def test_empty_folders_of_a_hierarchical_bucket(gcs, page_size):
    env, top, key = gcs.env, gcs.url, gcs.url.rpartition("/")[2]
    gcs.front.folders = {f"{key}/{name}" for name in ("", "a/", "a/b/", "m/", "z/")}
    gcs.front.page_size = page_size
    for name in ("f", "m/g"):
        env.write_file(f"{top}/{name}", b"data")
    assert env.get_children(top) == ["a", "f", "m", "z"]
    assert env.is_directory(f"{top}/a/b") and not env.file_exists(f"{top}/a/c")
    assert [row[0].removeprefix(top) for row in env.walk(top)] == ["", "/a", "/a/b", "/m", "/z"]
    env.delete_dir(f"{top}/z")
    env.rename_file(f"{top}/a", f"{top}/moved")
    assert env.get_children(top) == ["f", "m", "moved"]
    assert env.is_directory(f"{top}/moved/b")
    env.delete_recursively(top)
    assert (env.file_exists(top), gcs.front.folders) == (False, set())
    assert len(gcs.sent("storageLayout")) == 1
