"""Azure's uploads, appends and copies, with rivals and lost replies."""

import base64
import gzip
import math
import urllib.parse
import urllib.request

import pytest
from azure.storage.blob import ContentSettings, StandardBlobTier

from tests.support.azurite import BLOCK, LARGE, OnAzurite, azure_options, failure
from tests.support.proxy import LoseReply, Reply
from tfenv import Env, errors
from tfenv.fs import RetryingFileSystem
from tfenv.fs._clients.azure import upload
from tfenv.fs._clients.azure.upload import block_bytes
from tfenv.testing import FakeClock

pytestmark = pytest.mark.usefixtures("no_collector_pauses")

PUBLISH = "PUT (?!.*blockid)"
SIZES = pytest.mark.parametrize("data", [b"", b"small", LARGE], ids=len)


def append(env, url, data):
    with env.open(url, "ab") as file:
        file.write(data)


def copy_reply(status, progress="0/9", copy_id="ours"):
    names = ("x-ms-copy-status", "x-ms-copy-progress", "x-ms-copy-id", "ETag")
    return Reply(202, b"", dict(zip(names, (status, progress, copy_id, '"1"'), strict=True)))


def test_blocks_reach_a_very_large_blob_within_the_services_limits():
    sizes = [block_bytes(number) for number in range(50_000)]
    assert sum(sizes) > 100 << 40
    assert max(sizes) == 4000 << 20


class TestWrites(OnAzurite):
    @pytest.mark.parametrize("action", [500, "cut request", "lose reply"])
    @pytest.mark.parametrize("pattern", ["blockid", "comp=blocklist"])
    def test_upload_survives_one_failure(self, env, proxy, url, pattern, action):
        proxy.on(pattern, action)
        env.write_file(url, LARGE)
        assert proxy.fired and env.read_file(url) == LARGE

    @pytest.mark.parametrize("data", [b"small", LARGE], ids=len)
    def test_a_rename_keeps_the_encryption_scope(self, env, proxy, url, data):
        env.write_file(url, data)  # Azurite has no scopes, so the proxy reports one.
        headers = {"ETag": env.file_info(url).version, "x-ms-encryption-scope": "own"}
        proxy.on(f"^HEAD .*/{url[5:]}$", Reply(200, data, headers))
        proxy.received.clear()
        env.rename_file(url, url + "2")
        puts = [each for each in proxy.received if each.request.startswith("PUT")]
        assert {each.headers["x-ms-encryption-scope"] for each in puts} == {"own"}
        assert all("blockid" in put.request for put in puts if put.headers["x-ms-copy-source"])
        assert env.read_file(url + "2") == data

    def test_failed_upload_keeps_the_old_blob(self, env, proxy, url):
        env.write_file(url, b"old")
        proxy.on("blockid", 403)
        with pytest.raises(errors.PermissionDeniedError):
            env.write_file(url, LARGE)
        assert env.read_file(url) == b"old"

    def test_only_a_few_blocks_are_held(self, proxy, url):
        options = azure_options(proxy.endpoint, blocksize=BLOCK, max_concurrency=3)
        proxy.delay = 0.1
        Env(storage_options={"az": options}).write_file(url, bytes(12 * BLOCK))
        assert proxy.most_at_once == 3

    def test_two_writers_never_mix(self, env, proxy, rival, url):
        theirs = LARGE[::-1]
        proxy.on("comp=blocklist", lambda: rival.write_file(url, theirs))
        with pytest.raises(errors.AbortedError, match="during the upload"):
            env.write_file(url, LARGE)
        assert env.read_file(url) == theirs

    def test_writer_that_gives_up_spares_its_rival(self, env, proxy, rival, url):
        def give_up():
            with pytest.raises(KeyError), rival.new_writable_file(url, atomic=True) as file:
                file.append(bytes(6 * BLOCK))
                raise KeyError

        proxy.on("comp=blocklist", give_up)
        env.write_file(url, LARGE)
        assert proxy.fired and env.read_file(url) == LARGE

    def test_an_append_blob_stays_one(self, env, container, key, url):
        blob = container.get_blob_client(key)
        blob.create_append_blob()
        blob.append_block(b"log,")
        with pytest.raises(errors.FailedPreconditionError, match="append blob"):
            append(env, url, b"mine")
        blob.append_block(b"more")
        env.copy_file(url, url + "2", progress=lambda done, total: None)
        assert env.read_file(url) == env.read_file(url + "2") == b"log,more"

    def test_blocks_that_another_client_left(self, env, container, key, url):
        container.get_blob_client(key).stage_block("an ID of its own kind", b"left")
        env.write_file(url, LARGE)
        assert env.read_file(url) == LARGE
        container.get_blob_client(key + "2").stage_block("1", b"left")
        with pytest.raises(errors.FailedPreconditionError, match="another client's blocks"):
            env.write_file(url + "2", LARGE)

    @SIZES
    @pytest.mark.parametrize("mode", ["xb", "ab"])
    def test_lost_reply_is_no_conflict_with_ones_own_write(self, env, proxy, url, mode, data):
        proxy.on(PUBLISH, "lose reply")
        with env.open(url, mode) as file:
            file.write(data)
        assert proxy.fired and env.read_file(url) == data
        assert env.file_info(url).metadata == {}

    @SIZES
    def test_lost_reply_and_then_a_rival_is_unknown(self, env, proxy, rival, url, data):
        env.write_file(url, b"old")
        proxy.on(PUBLISH, LoseReply(lambda: append(rival, url, b"B")))
        with pytest.raises(errors.UnknownError, match="outcome is unknown"):
            env.write_file(url, data, if_version=env.file_info(url).version)
        assert env.read_file(url) == data + b"B"

    def test_append_whose_reply_is_lost_is_not_invited_twice(self, env, proxy, rival, url):
        env.write_file(url, b"0")
        proxy.on(PUBLISH, LoseReply(lambda: append(rival, url, b"B")))
        with pytest.raises(errors.UnknownError, match="outcome is unknown"):
            append(env, url, b"A")
        assert env.read_file(url) == b"0AB"

    @pytest.mark.parametrize("data", [b"small", LARGE], ids=len)
    def test_rival_comes_first(self, env, proxy, rival, url, data):
        proxy.on(PUBLISH, lambda: rival.write_file(url, b"theirs"), times=3)
        with pytest.raises(errors.AbortedError):
            append(env, url, data)
        with pytest.raises(errors.AbortedError):
            append(env, url, data)
        with pytest.raises(errors.AbortedError):
            env.write_file(url, data, if_version=env.file_info(url).version)
        assert env.read_file(url) == b"theirs"

    def test_append_sends_only_what_is_new(self, env, proxy, url):
        env.write_file(url, LARGE)
        proxy.received.clear()
        with env.new_appendable_file(url) as file:
            file.append(b"one")
            file.sync()
            file.append(b"two")
        assert sum(each.length for each in proxy.received) + proxy.bytes_served < BLOCK
        assert env.read_file(url) == LARGE + b"onetwo"

    def test_append_to_a_large_blob_without_blocks(self, env, container, key, url):
        container.upload_blob(key, LARGE)
        append(env, url, b"end")
        assert env.read_file(url) == LARGE + b"end"

    @pytest.mark.parametrize(
        "carry",
        [
            lambda env, a, b: env.copy_file(a, b),
            lambda env, a, b: env.copy_file(a, b, overwrite=False),
            lambda env, a, b: env.copy_file(a, b, progress=lambda *report: None),
            lambda env, a, b: env.rename_file(a, b, overwrite=False),
            lambda env, a, b: env.rename_file(a[:-2], b[:-2]),
            lambda env, a, b: (append(env, a, LARGE), env.rename_file(a, b)),
        ],
        ids=["copy", "exclusive", "progress", "rename", "directory", "append"],
    )
    def test_attributes_are_kept(self, env, container, key, url, carry):
        settings = {"content_type": "text/csv", "content_encoding": "gzip"}
        settings |= {"content_language": "fr", "cache_control": "no-cache"}
        settings |= {"content_disposition": "inline"}
        metadata, tags = {"Owner": "me", "is_directory": "false"}, {"a b": "c+d"}
        container.upload_blob(
            f"{key}/a/f",
            stored := gzip.compress(b"text"),
            content_settings=ContentSettings(**settings),
            metadata=metadata,
            tags=tags,
            standard_blob_tier=StandardBlobTier.COOL,
        )
        carry(env, f"{url}/a/f", f"{url}/b/f")
        blob = container.get_blob_client(f"{key}/b/f")
        found = blob.get_blob_properties()
        found.metadata.pop("tfenv_write", None)
        assert {name: found.content_settings[name] for name in settings} == settings
        assert (found.metadata, found.blob_tier, blob.get_blob_tags()) == (metadata, "Cool", tags)
        assert env.read_file(f"{url}/b/f").startswith(stored)

    @pytest.mark.parametrize(
        "metadata",
        [{f"k{n}": "v" for n in range(300)}, {"a_b": "", "a1": " x", "A": "é" * 3500, "_a": "\n"}],
        ids=["many", "odd"],
    )
    def test_metadata_up_to_the_limit(self, rival, url, metadata):
        rival.write_file(f"{url}/a", b"", metadata=metadata)
        rival.rename_file(f"{url}/a", f"{url}/b", overwrite=False)
        assert rival.file_info(f"{url}/b").metadata == metadata
        assert [info.metadata for info in rival.list_files(url)] == [metadata]

    def test_copy_is_on_the_server_unless_that_is_refused(self, env, proxy, url):
        env.write_file(f"{url}/d/a", LARGE)
        env.copy_file(f"{url}/d/a", f"{url}/d/b")
        assert proxy.bytes_served < BLOCK
        proxy.on("PUT .*/e/.$", failure(403, "CannotVerifyCopySource"), times=2)
        env.rename_file(f"{url}/d", f"{url}/e")
        assert [env.read_file(f"{url}/e/{name}") for name in "ab"] == [LARGE] * 2

    def test_exclusive_copy_meets_faults(self, env, proxy, rival, url):
        env.write_file(f"{url}/a", b"ours")
        proxy.on("PUT", "lose reply")
        env.rename_file(f"{url}/a", f"{url}/b", overwrite=False)
        proxy.on("PUT", lambda: rival.write_file(f"{url}/c", b"theirs"))
        with pytest.raises(errors.AlreadyExistsError):
            env.rename_file(f"{url}/b", f"{url}/c", overwrite=False)
        proxy.on("PUT", lambda: rival.write_file(f"{url}/b", b"newer"))
        with pytest.raises(errors.AbortedError):
            env.rename_file(f"{url}/b", f"{url}/d", overwrite=False)
        assert [env.read_file(info.path) for info in env.list_files(url)] == [b"newer", b"theirs"]

    def test_rename_waits_for_a_pending_copy(self, env, proxy, url):
        env.write_file(f"{url}/a", b"1")
        proxy.on("PUT", copy_reply("pending"))
        for status in ("pending", "pending", "success"):
            proxy.on("HEAD .*/b$", copy_reply(status))
        env.rename_file(f"{url}/a", f"{url}/b")
        assert proxy.fired == 4
        assert proxy.requests[-1].startswith("DELETE")

    @pytest.mark.parametrize(
        ("reply", "error", "is_tidied"),
        [
            (copy_reply("failed"), errors.AbortedError, True),
            (copy_reply("success", copy_id="theirs"), errors.AbortedError, False),
        ],
    )
    def test_unfinished_copy_keeps_its_source(self, proxy, url, reply, error, is_tidied):
        env = Env(storage_options={"az": azure_options(proxy.endpoint, deadline=2)})
        env.write_file(f"{url}/a", b"1")
        proxy.on("PUT", copy_reply("pending"), times=2)
        proxy.on("HEAD .*/b$", reply, times=math.inf)
        with pytest.raises(error):
            env.rename_file(f"{url}/a", f"{url}/b")
        assert env.read_file(f"{url}/a") == b"1"
        assert any(request.startswith("DELETE") for request in proxy.requests) == is_tidied

    def test_a_queued_copy_is_waited_for(self, env, proxy, url):
        env.write_file(f"{url}/a", b"1")
        clock = FakeClock()
        env.register_file_system("az", RetryingFileSystem(env.get_file_system("az"), clock=clock))
        start = clock.monotonic_nanos()
        proxy.on("PUT", copy_reply("pending"))
        proxy.on("HEAD .*/b$", copy_reply("pending"), times=50)
        proxy.on("HEAD .*/b$", copy_reply("success"))
        env.rename_file(f"{url}/a", f"{url}/b")
        assert clock.monotonic_nanos() - start > 80e9
        assert not any("comp=copy" in request for request in proxy.requests)

    @pytest.mark.parametrize("data", [b"small", LARGE], ids=len)
    def test_a_copy_that_fails_keeps_the_old_content(self, env, proxy, rival, url, data):
        env.write_file(f"{url}/a", data)
        env.write_file(f"{url}/b", b"old")

        def as_azure():
            """Fail every write, and first empty the destination of a copy that may replace it."""
            headers = proxy.received[-1].headers
            if "x-ms-copy-source" not in headers or "blockid" in proxy.received[-1].request:
                return failure(400, "InvalidInput")
            if headers["If-None-Match"] == "*":
                return None
            rival.write_file(f"{url}/b", b"")
            return copy_reply("failed")

        proxy.on("PUT", as_azure, times=math.inf)
        with pytest.raises(errors.OpError):
            env.rename_file(f"{url}/a", f"{url}/b")
        assert (env.read_file(f"{url}/a"), env.read_file(f"{url}/b")) == (data, b"old")

    def test_the_server_copies_the_blocks_that_replace_a_large_blob(
        self, env, proxy, url, monkeypatch
    ):
        def copy_block():
            """Azurite lacks this request. The source is read with only what the request gives."""
            request, headers, _ = proxy.received[-1]
            pin = {"x-ms-range": headers["x-ms-source-range"]}
            pin["If-Match"] = headers["x-ms-source-if-match"]
            source = headers["x-ms-copy-source"].replace(proxy.endpoint, f"http://{proxy.target}")
            with urllib.request.urlopen(urllib.request.Request(source, headers=pin)) as reply:
                name = base64.b64decode(urllib.parse.parse_qs(request)["blockid"][0])
                staged[name[-1]] = reply.read()
            return 201

        monkeypatch.setattr(upload, "_COPIED_BLOCK_BYTES", 2 * BLOCK)
        env.write_file(f"{url}/a", LARGE)
        env.write_file(f"{url}/b", b"old")
        staged, proxy.bytes_served = {}, 0
        proxy.on("PUT .*blockid", copy_block, times=math.inf)
        proxy.on("PUT .*comp=blocklist", Reply(201, headers={"ETag": '"1"'}))
        env.copy_file(f"{url}/a", f"{url}/b")
        assert b"".join(staged[number] for number in range(2)) == LARGE
        assert "comp=blocklist" in proxy.requests[-1] and proxy.bytes_served < BLOCK

    def test_an_append_blob_is_renamed_over_a_block_blob(self, env, container, key, url):
        blob = container.get_blob_client(f"{key}/log")
        blob.create_append_blob()
        blob.append_block(b"lines")
        env.write_file(f"{url}/old", b"old")
        env.rename_file(f"{url}/log", f"{url}/old")
        assert (env.get_children(url), env.read_file(f"{url}/old")) == (["old"], b"lines")

    @pytest.mark.parametrize("source", ["d/f", "d"])
    def test_write_just_before_a_renames_deletion_is_kept(self, env, proxy, rival, url, source):
        env.write_file(f"{url}/d/f", b"old")
        proxy.on("DELETE .*/f", lambda: rival.write_file(f"{url}/d/f", b"new"))
        with pytest.raises(errors.AbortedError, match="during the rename"):
            env.rename_file(f"{url}/{source}", f"{url}/moved")
        assert env.read_file(f"{url}/d/f") == b"new"

    def test_rename_survives_a_lost_deletion(self, env, proxy, url):
        env.write_file(f"{url}/a", b"1")
        proxy.on("DELETE", "lose reply")
        env.rename_file(f"{url}/a", f"{url}/b")
        assert proxy.fired and env.get_children(url) == ["b"]

    def test_leases_and_snapshots_are_no_races(self, env, container, key, url):
        env.write_file(url, b"1")
        blob = container.get_blob_client(key)
        blob.create_snapshot()
        with pytest.raises(errors.FailedPreconditionError, match="SnapshotsPresent"):
            env.delete_file(url)
        blob.acquire_lease()
        with pytest.raises(errors.FailedPreconditionError, match="LeaseIdMissing"):
            append(env, url, b"2")
