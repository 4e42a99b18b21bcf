"""Keys that other clients leave in a bucket: untidy ones, and files named as directories are."""

import logging
import random

import pytest

from tests.support.servers import s3_client, s3_options, unique_name
from tests.support.wrappers import HandWritten, Unchanged, watching, wrap
from tfenv import Env, errors, gfile, use_env
from tfenv.fs import CachingFileSystem, ForwardingFileSystem, RetryingFileSystem
from tfenv.testing import FakeEnv


class Bucket:
    """An Env, a folder, and another client that stores each key with its own name as content."""

    def __init__(self, env, top, store):
        self.env, self.top, self._store = env, top, store

    def put(self, *keys):
        for key in keys:
            self._store(f"{self.top}/{key}", b"" if key.endswith("/") else key.encode())

    def below(self, paths):
        return sorted(path.removeprefix(self.top + "/") for path in paths)

    def keys(self):
        return self.below(info.path for info in self.env.list_files(self.top))


def fake_bucket(scheme="s3"):
    env = FakeEnv()
    return Bucket(env, f"{scheme}://bucket/top", env.put_object)


@pytest.fixture(params=["moto", "s3", "gs"])
def bucket(request):
    if request.param != "moto":
        return fake_bucket(request.param)
    endpoint = request.getfixturevalue("moto_endpoint")
    client = s3_client(endpoint)

    def store(url, data):
        client.put_object(Bucket="bucket", Key=url.removeprefix("s3://bucket/"), Body=data)

    env = Env(storage_options={"s3": s3_options(endpoint)})
    return Bucket(env, f"s3://bucket/{unique_name()}", store)


def wrapped(bucket, wrapper):
    wrap(bucket.env, bucket.top.partition(":")[0], wrapper)
    return bucket.env, bucket.top


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [Unchanged, HandWritten, watching])
def test_a_final_slash_deletes_the_directory_and_not_the_file(bucket, wrapper):
    bucket.put("p", "p/f", "q")
    env, top = wrapped(bucket, wrapper)
    env.delete_recursively(f"{top}/p/")
    assert bucket.keys() == ["p", "q"]
    with pytest.raises(NotADirectoryError):
        env.delete_recursively(f"{top}/p/")
    assert bucket.keys() == ["p", "q"]


def test_a_file_and_a_directory_of_one_name_are_both_there(bucket):
    bucket.put("p", "p/f")
    env, top = bucket.env, bucket.top
    assert list(env.walk(top)) == [(top, ["p"], ["p"]), (f"{top}/p", [], ["f"])]
    assert env.get_children(top) == ["p"]
    assert bucket.below(env.get_matching_paths(f"{top}/**")) == bucket.keys() == ["p", "p/f"]
    assert [env.is_directory(f"{top}/{name}") for name in ("p", "p/")] == [False, True]
    env.write_file(f"{top}/p", b"new")
    env.write_file(f"{top}/p/g", b"")
    env.rename_file(f"{top}/p/", f"{top}/moved")
    assert bucket.keys() == ["moved/f", "moved/g", "p"]
    assert env.read_file(f"{top}/p") == b"new"


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [Unchanged, CachingFileSystem])
@pytest.mark.parametrize("key", ["d//x", "d/./x", "/d/x"])
def test_an_untidy_url_means_that_key_if_it_exists(bucket, key, wrapper):
    bucket.put(key, "d/x")
    env, top = wrapped(bucket, wrapper)
    assert [env.read_file(f"{top}/{name}") for name in (key, "d/x")] == [key.encode(), b"d/x"]
    with env.open(f"{top}/{key}", "a") as file:
        file.write("+")
    env.copy_file(f"{top}/{key}", f"{top}/copy")
    assert env.read_file(f"{top}/copy") == key.encode() + b"+"
    env.delete_file(f"{top}/{key}")
    assert bucket.keys() == ["copy", "d/x"]
    assert env.read_file(f"{top}/{key}") == b"d/x"
    env.write_file(f"{top}/{key}y", b"")
    assert bucket.keys() == ["copy", "d/x", "d/xy"]


@pytest.mark.parametrize(
    "wrapper", [Unchanged, HandWritten, lambda fs: watching(fs, ["delete_file"])]
)
def test_an_untidy_directory_is_not_taken_for_the_tidy_one(bucket, wrapper):
    bucket.put("d//e/x", "d/e/x", "d/e/y")
    env, top = wrapped(bucket, wrapper)
    assert env.get_children(f"{top}/d//e") == ["x"]
    env.delete_recursively(f"{top}/d//e")
    assert bucket.keys() == ["d/e/x", "d/e/y"]


def test_an_untidy_key_can_be_renamed_to_its_tidy_name(bucket):
    bucket.put("d//x")
    bucket.env.rename_file(f"{bucket.top}/d//x", f"{bucket.top}/d/x")
    assert bucket.keys() == ["d/x"]


@pytest.mark.slow
def test_a_server_that_tidies_keys_loses_nothing_to_a_rename(seaweed_endpoint):
    env, top = (
        Env(storage_options={"s3": s3_options(seaweed_endpoint)}),
        f"s3://bucket/{unique_name()}",
    )
    env.write_file(f"{top}/d/x", b"kept")
    for untidy in (
        f"{top}/d//x",
        f"{top}/d/./x",
        f"{top}//d/x",
        top.replace("t/t", "t//t") + "/d/x",
    ):
        env.rename_file(untidy, f"{top}/d/x")
        assert env.read_file(untidy) == b"kept"
    env.rename_file(f"{top}/d/x", f"{top}/d//x")
    env.rename_file(f"{top}//d", f"{top}/d")
    assert [info.path for info in env.list_files(f"{top}//d")] == [f"{top}//d/x"]


ODD_KEYS = ["/lead", "d/./y", "d//x", "d/x", "t/../../up"]


def test_every_key_is_listed_or_named_in_a_warning(bucket, caplog):
    bucket.put(*ODD_KEYS)
    env, top = bucket.env, bucket.top
    assert bucket.keys() == ODD_KEYS
    assert bucket.below(env.get_matching_paths(f"{top}/**")) == sorted([*ODD_KEYS, "d", "t"])
    assert bucket.below(env.get_matching_paths(f"{top}/d/**/x")) == ["d//x", "d/x"]
    assert not caplog.records
    with caplog.at_level(logging.WARNING, "tfenv"):
        assert [env.get_children(f"{top}/{d}") for d in ("", "d", "t")] == [["d", "t"], ["x"], []]
    assert [key for key in ODD_KEYS if f"{top}/{key}'" not in caplog.text] == ["d/x"]


@pytest.mark.parametrize("caller", ["env", "gfile", "view"])
def test_a_walk_that_cannot_show_a_key_raises_after_the_rest(bucket, caller):
    bucket.put("d//x", "d/y", "e/z")
    view = bucket.env.as_fsspec(bucket.top.partition(":")[0])
    walk = {"env": bucket.env.walk, "gfile": gfile.walk, "view": view.walk}[caller]
    seen = []
    with use_env(bucket.env), pytest.raises(errors.FailedPreconditionError) as failure:
        for _, _, files in walk(bucket.top):
            seen += files
    assert seen == ["y", "z"]
    assert failure.value.filename.endswith("/d")


def test_a_walk_that_is_pruned_above_such_a_key_is_whole(bucket):
    bucket.put("d//x", "e/z")
    seen = []
    for _, directories, files in bucket.env.walk(bucket.top):
        directories[:] = [each for each in directories if each != "d"]
        seen += files
    assert seen == ["z"]


def test_one_folder_is_listed_and_matched_beside_such_a_key(bucket):
    bucket.put("d//x", "d/y")
    view, folder = bucket.env.as_fsspec(bucket.top.partition(":")[0]), f"{bucket.top}/d"
    listings = [view.ls(folder, detail) for detail in (None, False)]
    listings += [[each["name"] for each in view.ls(folder, detail=True)], view.glob(f"{folder}/*")]
    listings += [bucket.env.get_matching_paths(f"{bucket.top}/*/*")]
    assert [[name.rpartition("/d/")[2] for name in each] for each in listings] == [["y"]] * 5


def test_the_views_deep_listings_show_such_a_key_or_raise(bucket):
    bucket.put("/lead.csv", "d//x.csv", "d/y.csv", "d/z.txt")
    view = bucket.env.as_fsspec(bucket.top.partition(":")[0])
    top = view.info(bucket.top)["name"]
    assert view.glob(f"{top}/**/*.csv") == [f"{top}//lead.csv", f"{top}/d//x.csv", f"{top}/d/y.csv"]
    assert view.glob(f"{top}/*/*.csv") == [f"{top}/d/y.csv"]
    assert view.find(f"{top}/d", maxdepth=1) == [f"{top}/d/y.csv", f"{top}/d/z.txt"]
    with pytest.raises(errors.FailedPreconditionError):
        view.du(f"{top}/d", maxdepth=2)


def test_a_wrapper_that_cannot_show_a_key_makes_whole_listings_raise(fake_env):
    class Counting(ForwardingFileSystem):
        def stat(self, path):
            return super().stat(path)

    fake_env.put_object("s3://b/d//x", b"data")
    fake_env.register_file_system("s3", Counting(fake_env.get_file_system("s3")))
    for listing in (
        lambda: list(fake_env.list_files("s3://b")),
        lambda: fake_env.get_matching_paths("s3://b/**"),
        lambda: fake_env.as_fsspec("s3").find("b"),
    ):
        with pytest.raises(errors.FailedPreconditionError, match="b/d'"):
            listing()


def test_listed_paths_name_their_own_keys_below_an_untidy_top(bucket):
    bucket.put("d//x", "d/x")
    found = [bucket.env.read_file(info.path) for info in bucket.env.list_files(f"{bucket.top}//d/")]
    assert sorted(found) == [b"d//x", b"d/x"]


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [Unchanged, RetryingFileSystem])
def test_a_tree_is_deleted_with_every_key(bucket, wrapper):
    bucket.put(*(f"doomed/{key}" for key in [*ODD_KEYS, "p", "p/f", "e//"]), "up", "doomed-not")
    env, top = wrapped(bucket, wrapper)
    env.delete_recursively(f"{top}/doomed")
    assert (bucket.keys(), env.file_exists(f"{top}/doomed")) == (["doomed-not", "up"], False)


def test_a_wrapper_that_sees_each_deletion_sees_untidy_keys_too(bucket):
    keys = ["d//x", "d/x", "p", "p/f"]
    bucket.put(*keys)
    watcher = wrap(
        bucket.env, bucket.top.partition(":")[0], lambda fs: watching(fs, ["delete_file"])
    )
    bucket.env.delete_recursively(bucket.top)
    assert bucket.below(watcher.seen["delete_file"]) == keys
    assert not bucket.env.file_exists(bucket.top)


def random_tree(chance):
    bucket, names = fake_bucket(), ["a", "a-b", "ab", "b.txt", "c"]
    for _ in range(chance.randrange(1, 25)):
        bucket.put(
            "/".join(chance.choices(names, k=chance.randint(1, 4))) + "/" * (chance.random() < 0.2)
        )
    return bucket


@pytest.mark.parametrize("seed", range(40))
def test_one_listing_matches_what_a_listing_of_each_folder_does(seed):
    chance = random.Random(seed)
    bucket, plain = random_tree(chance), FakeEnv()
    plain.register_file_system("s3", HandWritten(bucket.env.get_file_system("s3")))
    for _ in range(15):
        segments = chance.choices(
            ["**", "**", "*", "a", "a*", "?", "*.txt"], k=chance.randint(1, 4)
        )
        pattern = "/".join([bucket.top, *segments]) + "/" * (chance.random() < 0.2)
        assert bucket.env.get_matching_paths(pattern) == plain.get_matching_paths(pattern), pattern


@pytest.mark.parametrize("seed", range(40))
def test_reading_ahead_changes_no_walk_that_prunes_and_writes(seed, monkeypatch):
    monkeypatch.setattr("tfenv.testing._disk.store._KEYS_PER_PAGE", 4)

    def walked(reads_ahead):
        monkeypatch.setattr("tfenv.testing._disk.store.FakeStore.is_remote", reads_ahead)
        chance, seen = random.Random(seed), []
        env = (bucket := random_tree(chance)).env
        for folder, directories, files in env.walk(bucket.top):
            seen.append((folder, [*directories], files))
            for name in [*directories]:
                draw = chance.random()
                if draw < 0.1:
                    directories.remove(name)
                elif draw < 0.2:
                    env.delete_recursively(f"{folder}/{name}/")
                elif draw < 0.3 and len(seen) < 30:
                    env.write_file(f"{folder}/{name}/new/f", b"")
        return seen

    assert walked(True) == walked(False)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [Unchanged, HandWritten])
def test_a_doubled_final_slash_means_that_prefix_if_it_exists(bucket, wrapper):
    bucket.put("d//x", "d//e/y", "d/keep")
    env, top = wrapped(bucket, wrapper)
    assert bucket.below(info.path for info in env.list_files(f"{top}/d//")) == ["d//e/y", "d//x"]
    env.delete_recursively(f"{top}/d//")
    assert bucket.keys() == ["d/keep"]
    assert [env.read_file(info.path) for info in env.list_files(f"{top}/d//")] == [b"d/keep"]


def test_a_pattern_that_starts_with_an_untidy_key_matches_below_it(bucket):
    bucket.put("d//x", "d//e/y", "d/keep", "tidy/x")
    for pattern, matches in {
        "d//*": ["d//e", "d//x"],
        "d//**/y": ["d//e/y"],
        "d//*/": ["d//e/"],
        "d//x": ["d//x"],
        "tidy//*": ["tidy/x"],
    }.items():
        assert bucket.below(bucket.env.get_matching_paths(f"{bucket.top}/{pattern}")) == matches


def test_a_marker_with_content_is_named_in_a_warning(fake_env, caplog):
    fake_env.put_object("s3://b/d/odd/", b"data")
    assert list(fake_env.list_files("s3://b/d")) == []
    assert "'s3://b/d/odd/' holds 4 bytes" in caplog.text


def test_what_minio_hides_behind_a_file_is_not_left_in_silence(minio_endpoint):
    env = Env(storage_options={"s3": s3_options(minio_endpoint, check_conflicts=False)})
    top = f"s3://bucket/{unique_name()}"
    for name in ("a/p", "a/p/f", "b/p", "b/p/q", "b/p/q/f"):
        env.write_file(f"{top}/{name}", b"data")
    env.delete_recursively(f"{top}/b")
    with pytest.raises(errors.FailedPreconditionError, match="a/p/f"):
        env.rename_file(f"{top}/a", f"{top}/moved")
    assert [info.path for info in env.list_files(top)] == [f"{top}/a/p/f", f"{top}/moved/p"]
