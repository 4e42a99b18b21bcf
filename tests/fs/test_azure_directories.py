"""Azure's directory markers, listings and odd keys."""

import logging
import math
import urllib.parse

import adlfs
import pytest

from tests.support.azurite import ACCOUNT, OnAzurite, azure_options, failure
from tests.support.proxy import Proxy, Reply
from tfenv import Env, errors
from tfenv.fs._clients.azure import directories

MARKERS = [
    ("", {"hdi_isfolder": "true"}),
    ("", {"Hdi_isfolder": "true"}),
    ("", {"is_directory": "true"}),
    ("/", {"hdi_isfolder": "true"}),
    ("/", {"is_directory": "false"}),
    ("/", {}),
]


def blobs_at(container, key):
    return [blob.name.removeprefix(key) for blob in container.list_blobs(key)]


def listing(items, marker=""):
    xml = f"<Blobs>{items}</Blobs><NextMarker>{marker}</NextMarker>"
    return Reply(200, f"<EnumerationResults>{xml}</EnumerationResults>".encode())


class HierarchicalNamespace(Proxy):
    """Refuses what such an account does: a final slash, and deleting a directory with contents."""

    def __init__(self, endpoint, container):
        super().__init__(endpoint)
        self.container = container

    def action_for(self, request):
        method, target = request.split()
        key = urllib.parse.unquote(target.partition("?")[0]).removeprefix(f"/{ACCOUNT}/bucket/")
        if key.endswith("/"):
            return failure(400, "InvalidUri")
        if method == "DELETE" and blobs_at(self.container, key + "/"):
            return failure(409, "DirectoryIsNotEmpty")
        return super().action_for(request)


class TestDirectories(OnAzurite):
    @pytest.mark.parametrize(("slash", "metadata"), MARKERS, ids=str)
    def test_other_clients_markers(self, env, container, key, url, slash, metadata):
        for name in ("d", "d/empty", "d/full"):
            container.upload_blob(f"{key}/{name}{slash}", b"", metadata=metadata)
        env.write_file(f"{url}/d/full/f", b"1")
        for spelling in ("empty", "empty/", "full"):
            assert env.stat(f"{url}/d/{spelling}").is_directory
            for call in (env.read_file, env.delete_file, lambda at: env.write_file(at, b"")):
                with pytest.raises(IsADirectoryError):
                    call(f"{url}/d/{spelling}")
        env.rename_file(f"{url}/d", f"{url}/e")
        assert list(env.walk(url)) == [
            (url, ["e"], []),
            (f"{url}/e", ["empty", "full"], []),
            (f"{url}/e/empty", [], []),
            (f"{url}/e/full", [], ["f"]),
        ]
        assert [info.path for info in env.list_files(url)] == [f"{url}/e/full/f"]
        assert blobs_at(container, key) == ["/e", "/e/empty", "/e/full", "/e/full/f"]
        for name in ("e/empty", "e/full", "lone"):
            container.upload_blob(f"{key}/{name}{slash}", b"", metadata=metadata, overwrite=True)
        env.delete_dir(f"{url}/lone")
        env.delete_recursively(f"{url}/e")
        assert blobs_at(container, key) == []

    def test_adlfs_and_tfenv_read_each_other(self, env, endpoint, key, url):
        fs = adlfs.AzureBlobFileSystem(**azure_options(endpoint), skip_instance_cache=True)
        env.recursively_create_dir(f"{url}/empty")
        env.create_dir(f"{url}/d")
        env.write_file(f"{url}/d/f", b"1")
        top = f"bucket/{key}"
        assert fs.isfile(f"{top}/d/f") and fs.cat_file(f"{top}/d/f") == b"1"
        assert fs.info(f"{top}/empty")["type"] == "directory"
        assert {(each["name"].rstrip("/"), each["type"]) for each in fs.ls(top, detail=True)} == {
            (f"{top}/d", "directory"),
            (f"{top}/empty", "directory"),
        }
        fs.pipe_file(f"{top}/d/theirs", b"")
        assert env.get_children(f"{url}/d") == ["f", "theirs"]
        info = env.file_info(f"{url}/d/theirs")
        assert (info.is_directory, info.metadata) == (False, {})

    def test_content_is_never_taken_for_a_marker(self, env, container, key, url):
        container.upload_blob(key, b"data", metadata={"hdi_isfolder": "true"})
        assert env.read_file(url) == b"data"
        with pytest.raises(errors.InvalidArgumentError, match="hdi_isfolder"):
            env.write_file(url, b"", metadata={"HDI_isfolder": "true"})

    def test_marker_never_replaces_a_file(self, env, proxy, rival, url):
        proxy.on("PUT", lambda: rival.write_file(url, b"kept"))
        env.create_dir(url)
        assert env.read_file(url) == b"kept"

    def test_file_that_replaces_a_marker_is_not_deleted(self, env, proxy, container, key, url):
        def replace():
            container.upload_blob(key, b"kept", overwrite=True)

        env.create_dir(url)
        proxy.on(f"DELETE .*{key}$", replace)
        env.delete_dir(url)
        assert env.read_file(url) == b"kept"

    def test_file_and_directory_of_one_name(self, env, container, key, url):
        for name in ("d/p", "d/p/", "d/p/f"):
            container.upload_blob(f"{key}/{name}", b"" if name.endswith("/") else b"1")
        env.rename_file(f"{url}/d", f"{url}/e")
        assert blobs_at(container, key) == ["/e/p", "/e/p/", "/e/p/f"]
        assert list(env.walk(f"{url}/e"))[1] == (f"{url}/e/p", [], ["f"])
        env.delete_recursively(f"{url}/e/p/")
        assert blobs_at(container, key) == ["/e/p"]

    def test_untidy_keys_are_exact(self, env, container, key, url, caplog):
        for name in ("d//x", "d/x", "d/sub//y"):
            container.upload_blob(f"{key}/{name}", name.encode())
        assert env.read_file(f"{url}/d//x") == b"d//x"
        assert len(list(env.list_files(url))) == 3
        with caplog.at_level(logging.WARNING):
            assert env.get_children(f"{url}/d") == ["sub", "x"]
        assert "d//x" in caplog.text
        env.delete_file(f"{url}/d//x")
        assert blobs_at(container, key) == ["/d/sub//y", "/d/x"]
        env.delete_recursively(url)
        assert blobs_at(container, key) == []

    def test_listed_dots_are_not_resolved(self, env, proxy, key, url):
        env.write_file(f"{url}/d/f", b"")
        env.write_file(f"{url}/outside", b"kept")
        proxy.on("maxresults=1000", listing(f"<Blob><Name>{key}/d/../outside</Name></Blob>"))
        env.delete_recursively(f"{url}/d")
        assert env.read_file(f"{url}/outside") == b"kept"

    @pytest.mark.parametrize(
        "name",
        ["a\\b", "a.", "a./b", "a?versionid=1", "a" * 1025, "a/" * 254 + "a", "\udc80"],
        ids=range(7),
    )
    def test_key_that_would_be_misread(self, env, proxy, name):
        with pytest.raises(errors.InvalidArgumentError):
            env.write_file(f"az://bucket/{name}", b"")
        assert proxy.requests == []

    def test_limit_is_on_characters(self, env, url):
        env.write_file(f"{url}/{'é' * 1000}", b"1")
        assert env.get_children(url) == ["é" * 1000]

    def test_hierarchical_namespace(self, endpoint, container, rival, key, url):
        with HierarchicalNamespace(endpoint, container) as server:
            env = Env(storage_options={"az": azure_options(server.endpoint)})
            for name in ("", "a", "a/b", "a/b/c", "a/b-2", "a/empty"):
                env.create_dir(f"{url}/{name}")
            env.write_file(f"{url}/a/b/c/f", b"1")
            env.rename_file(f"{url}/a", f"{url}/z")
            env.delete_dir(f"{url}/z/empty")
            assert blobs_at(container, key) == ["", "/z", "/z/b", "/z/b-2", "/z/b/c", "/z/b/c/f"]
            server.on("DELETE .*/f$", lambda: rival.write_file(f"{url}/z/b/late", b""))
            with pytest.raises(errors.FailedPreconditionError, match="not empty"):
                env.delete_recursively(url)
            server.on("comp=list", failure(409, "PathConflict"))
            with pytest.raises(NotADirectoryError):
                env.get_children(f"{url}/z/b/late")
            env.delete_recursively(url)
        assert blobs_at(container, key) == []

    def test_pages_and_requests_side_by_side(self, env, proxy, rival, url, monkeypatch):
        monkeypatch.setattr(directories, "_BLOBS_PER_PAGE", 10)
        names = [f"f{number:02}" for number in range(35)]
        for name in names:
            rival.write_file(f"{url}/d/{name}", b"")
        assert len(list(env.list_files(url))) == 35
        assert len(proxy.requests) == 4
        assert env.get_children(f"{url}/d") == names
        proxy.delay = 0.05
        env.rename_file(f"{url}/d", f"{url}/e")
        assert proxy.most_at_once > 8
        proxy.most_at_once = 0
        env.delete_recursively(f"{url}/e")
        assert proxy.most_at_once > 8
        assert not env.file_exists(url)

    def test_directory_among_many_names_like_its_own(self, env, rival, url, monkeypatch):
        monkeypatch.setattr(directories, "_NEIGHBOURS", 2)
        for name in ("d-1", "d-2", "d-3", "d/f"):
            rival.write_file(f"{url}/{name}", b"")
        assert env.is_directory(f"{url}/d")

    def test_small_write_costs_two_requests_or_one(self, env, proxy, url):
        unchecked = azure_options(proxy.endpoint, check_conflicts=False)
        for each, count in [(env, 2), (Env(storage_options={"az": unchecked}), 1)]:
            each.write_file(f"{url}/a/b/first", b"1")
            proxy.requests.clear()
            each.write_file(f"{url}/a/b/second", b"1")
            assert len(proxy.requests) == count

    def test_unusual_listings(self, env, proxy, key, url):
        encoded = f'<Blob><Name Encoded="true">{key}/a%EF%BF%BF</Name></Blob>'
        folder = "<Properties><ResourceType>directory</ResourceType></Properties>"
        proxy.on("comp=list", listing("", marker="after an empty page"))
        proxy.on("comp=list", listing(f"{encoded}<Blob><Name>{key}/d</Name>{folder}</Blob>"))
        assert [(i.path, i.length) for i in env.list_files(url)] == [(f"{url}/a\uffff", 0)]
        proxy.on("comp=list", Reply(200, b"<html/>"))
        proxy.on("comp=list", listing(encoded, marker="again"), times=math.inf)
        for words in ("html", "repeated a token"):
            with pytest.raises(errors.InternalError, match=words):
                env.get_children(url)

    def test_denied_delete_says_what_is_left(self, env, proxy, url):
        for name in ("free", "held/a", "held/b"):
            env.write_file(f"{url}/{name}", b"")
        proxy.on("DELETE .*held/.", failure(403, "AuthorizationPermissionMismatch"), times=2)
        with pytest.raises(errors.PermissionDeniedError, match="held/a") as raised:
            env.delete_recursively(url)
        assert (raised.value.undeleted_files, raised.value.undeleted_dirs) == (2, 2)
        assert env.get_children(url) == ["held"]
