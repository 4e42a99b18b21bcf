"""Credentials that allow the work itself, and little else."""

import math

import pytest

from tests.support.proxy import Proxy, Reply
from tests.support.servers import s3_options, unique_name
from tfenv import Env, errors

OBJECTS = ["arn:aws:s3:::bucket/*"]


def env_with(options):
    return Env(storage_options={"s3": options})


@pytest.mark.slow
def test_a_user_limited_to_a_home(tls_minio):
    name = unique_name()
    env, home = env_with(tls_minio.add_home_user(name)), f"s3://bucket/home/{name}"
    assert not env.file_exists(home)
    for _ in range(2):
        env.recursively_create_dir(home)
        assert env.is_directory(home) and env.file_exists(home)
    env.write_file(f"{home}/d/f", b"data", atomic=True)
    env.sync_dir(home)
    assert env.get_matching_paths(f"{home}/**") == [f"{home}/d", f"{home}/d/f"]
    env.delete_recursively(home)
    assert not env.file_exists(home)
    for elsewhere in ("s3://bucket/home", "s3://bucket/home/other", "s3://bucket/home/other/f"):
        with pytest.raises(PermissionError):
            env.file_exists(elsewhere)


@pytest.mark.slow
@pytest.mark.parametrize("missing_is_403", [False, True], ids=["as MinIO", "as AWS"])
def test_a_user_who_may_not_list(plain_minio, missing_is_403):
    actions = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:GetObjectTagging"]
    options = plain_minio.add_user(unique_name(), {"Action": actions, "Resource": OBJECTS})
    top = f"s3://bucket/{unique_name()}"
    with Proxy(plain_minio.endpoint) as proxy:
        if missing_is_403:
            proxy.statuses[404] = 403
        env = env_with({**options, "endpoint_url": proxy.endpoint})
        for name, mode in [("w", "w"), ("x", "x"), ("a", "a"), ("a", "a")]:
            with env.open(f"{top}/d/{name}", mode) as file:
                file.write(mode)
        for overwrite in (True, False):
            env.copy_file(f"{top}/d/a", f"{top}/copy-{overwrite}", overwrite=overwrite)
            env.rename_file(f"{top}/copy-{overwrite}", f"{top}/e/{overwrite}", overwrite=overwrite)
        with pytest.raises(FileExistsError):
            env.copy_file(f"{top}/d/w", f"{top}/d/x", overwrite=False)
        env.write_file(f"{top}//d/w", b"v", if_version=env.file_info(f"{top}/d/w").version)
        env.recursively_create_dir(f"{top}/empty")
        env.delete_file(f"{top}/d/x")
        with pytest.raises(PermissionError if missing_is_403 else FileNotFoundError):
            env.read_file(f"{top}/d/x")
        with pytest.raises(PermissionError):
            env.is_directory(f"{top}/d")
    owner = env_with(plain_minio.options())
    left = {info.path[len(top) :]: owner.read_file(info.path) for info in owner.list_files(top)}
    assert left == {"/d/a": b"aa", "/d/w": b"v", "/e/False": b"aa", "/e/True": b"aa"}


@pytest.mark.slow
def test_users_who_may_only_write_or_only_delete(plain_minio):
    writer, deleter = (
        env_with(plain_minio.add_user(unique_name(), {"Action": [action], "Resource": OBJECTS}))
        for action in ("s3:PutObject", "s3:DeleteObject")
    )
    top = f"s3://bucket/{unique_name()}"
    writer.write_file(f"{top}/d/large", bytes(9 << 20))
    writer.write_file(f"{top}/d/small", b"data", atomic=True)
    deleter.delete_file(f"{top}/d/small")
    with pytest.raises(PermissionError):
        writer.delete_file(f"{top}/d/large")
    assert env_with(plain_minio.options()).get_children(f"{top}/d") == ["large"]


@pytest.mark.slow
def test_a_policy_that_allows_listing_only_folder_by_folder(moto_endpoint):
    top = f"s3://bucket/{unique_name()}"
    with Proxy(moto_endpoint) as proxy:
        env = env_with(s3_options(proxy.endpoint))
        env.write_file(f"{top}/d/e/f", b"")
        proxy.on("^(?!.*delimiter).*list-type", 403, times=math.inf)
        assert [info.path for info in env.list_files(top)] == [f"{top}/d/e/f"]
        assert env.get_matching_paths(f"{top}/**/f") == [f"{top}/d/e/f"]
        assert [files for _, _, files in env.walk(top)] == [[], [], ["f"]]


@pytest.mark.slow
def test_an_expired_token_is_named_although_a_head_has_no_body(moto_endpoint):
    body = b"<Error><Code>ExpiredToken</Code><Message>The token has expired.</Message></Error>"
    with Proxy(moto_endpoint) as proxy:
        proxy.on("", Reply(400, body), times=math.inf)
        env = env_with(s3_options(proxy.endpoint))
        for call in (env.stat, env.new_random_access_file, env.read_file, env.delete_file):
            with pytest.raises(errors.UnauthenticatedError, match="ExpiredToken"):
                call("s3://bucket/f")
