"""Azure's URLs, options and credentials."""

import base64
import json
import logging
import math
import os
import pickle
import ssl
import subprocess
import sys
import threading
import time
import traceback
from datetime import datetime
from urllib.parse import parse_qsl, urlsplit

import adlfs
import fsspec.config
import pytest
import trustme
from azure.core.credentials import AccessToken, AzureNamedKeyCredential, AzureSasCredential
from azure.storage.blob import BlobServiceClient, generate_blob_sas

from tests.support.azurite import (
    ACCOUNT,
    KEY,
    LARGE,
    OnAzurite,
    azure_client,
    azure_options,
    azurite,
    connection_string,
    failure,
    sas_token,
)
from tests.support.proxy import Proxy, Reply
from tests.support.servers import unique_name
from tfenv import Env, errors

pytestmark = pytest.mark.usefixtures("no_collector_pauses")

HOST = f"{ACCOUNT}.dfs.core.windows.net"


@pytest.fixture(autouse=True)
def _no_settings_from_the_machine(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AZURE_")]:
        monkeypatch.delenv(name)


def env_with(**options):
    return Env(storage_options={"az": options})


def with_sas(endpoint, token, **more):
    secret = f"SharedAccessSignature={token}"
    return env_with(connection_string=connection_string(endpoint, secret), **more)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"abfss://data@{HOST}/a@b", None),
        (f"lake://data@{HOST}/a", None),
        ("az://data@account/a", None),
        (f"abfs://me:secret@{HOST}/a", f"abfs://***@{HOST}/a"),
        (f"abfs://data@secret@{HOST}/a", f"abfs://***@{HOST}/a"),
        (f"https://secret@{HOST}/a", f"https://***@{HOST}/a"),
        ("az://data/a?sv=1&sig=secret", "az://data/a?sv=1&sig=***"),
        ("az://AccountName=a;AccountKey=secret/x==", "az://AccountName=a;AccountKey=***"),
    ],
)
def test_a_container_is_no_password(text, shown):
    assert errors.redact(text) == (shown or text)


def test_without_an_account_in_the_options_each_url_names_its_own():
    """Nothing is sent here: the test only looks at where a request would go."""
    fs = env_with(account_key=KEY).get_file_system("az")
    names = [
        fs.file_identity(f"abfs://data@{host}/f")
        for host in ("one.dfs.core.windows.net", "ONE.blob.core.windows.net", "two")
    ]
    assert names == ["data@one/f", "data@one/f", "data@two/f"]
    client = fs.store.requests.client.get()
    assert [client.account_of(name).url(name, {}) for name in names[1:]] == [
        "https://one.blob.core.windows.net/data/f",
        "https://two.blob.core.windows.net/data/f",
    ]
    for url in ("az://data/f", "abfs://data@one.dfs.example.test/f"):
        with pytest.raises(errors.InvalidArgumentError, match="Name the Azure account"):
            fs.file_identity(url)


def test_an_account_of_the_same_name_in_another_cloud_is_another():
    fs = env_with(account_name="one", account_key=KEY).get_file_system("az")
    assert fs.file_identity("abfs://data@one.dfs.core.windows.net/f") == "data/f"
    with pytest.raises(errors.InvalidArgumentError, match="options are for 'one'"):
        fs.file_identity("abfs://data@one.dfs.core.chinacloudapi.cn/f")


class TestAccounts(OnAzurite):
    def test_two_spellings_are_one_file(self, env, url, key):
        other = f"abfss://bucket@{HOST}/{key}"
        env.write_file(url, b"kept")
        env.rename_file(url, other)
        with pytest.raises(errors.InvalidArgumentError, match="onto itself"):
            env.copy_file(other, url)
        assert env.read_file(other) == b"kept"
        with pytest.raises(errors.NotFoundError) as raised:
            env.stat(other + "x")
        assert raised.value.filename == other + "x"

    @pytest.mark.parametrize(
        "first", ["bucket@other.dfs.core.windows.net", "bucket@", "bucket@a:b", "Bucket", HOST]
    )
    def test_url_for_anywhere_else_sends_nothing(self, env, proxy, first):
        for call in (env.read_file, env.delete_recursively, lambda at: env.write_file(at, b"")):
            with pytest.raises(errors.InvalidArgumentError):
                call(f"abfs://{first}/f")
        assert proxy.requests == []

    def test_container_is_never_created(self, env):
        env.write_file("az://bucket/source", b"1")
        calls = [env.recursively_create_dir, env.stat, lambda at: env.write_file(at, b"")]
        for call in [*calls, lambda at: env.copy_file("az://bucket/source", at)]:
            for url in ("az://typo/a", "az://typo"):
                with pytest.raises(errors.NotFoundError):
                    call(url)

    def test_environment_and_fsspecs_configuration(self, endpoint, url, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setitem(fsspec.config.conf, "abfs", azure_options(endpoint))
            Env().write_file(url, b"1")
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string(endpoint))
        assert Env().read_file(url) == b"1"
        with pytest.raises(errors.InvalidArgumentError, match="account_name is 'other'"):
            env_with(account_name="other", account_key=KEY).read_file(url)

    @pytest.mark.parametrize(
        "option", [{"colour": "red"}, {"request_session": 1}, {"blocksize": 0}], ids=str
    )
    def test_unusable_option_names_itself(self, endpoint, url, option):
        with pytest.raises(errors.InvalidArgumentError, match=next(iter(option))):
            env_with(**azure_options(endpoint, **option)).stat(url)

    def test_options_take_effect(self, proxy, url, caplog):
        options = {"timeout": 7, "blocksize": 50_000, "max_concurrency": 1, "read_timeout": 0.3}
        env = env_with(**azure_options(proxy.endpoint, default_cache_type="all", **options))
        proxy.on("comp=blocklist", "stay silent")
        env.write_file(url, LARGE)
        assert "default_cache_type" in caplog.text
        assert all("timeout=7" in request for request in proxy.requests)
        blocks = sorted(each.length for each in proxy.received if "blockid" in each.request)
        assert blocks == [len(LARGE) - 150_000, 50_000, 50_000, 50_000]

    def test_secondary_endpoint(self, proxy, endpoint, rival, url):
        rival.write_file(url, b"")
        both = f"{connection_string(proxy.endpoint)};BlobSecondaryEndpoint={endpoint}/{ACCOUNT}"
        assert env_with(connection_string=both, location_mode="secondary").file_exists(url)
        assert proxy.requests == []

    def test_registered_adlfs_gets_this_backend(self, proxy, key):
        env, fs = Env(), adlfs.AzureBlobFileSystem(**azure_options(proxy.endpoint))
        env.register_file_system("lake", fs)
        assert proxy.requests == []
        env.write_file(url := f"lake://bucket@{HOST}/{key}", b"1")
        env.write_file(url, b"2", if_version=env.file_info(url).version)
        assert (fs.cat_file(f"bucket/{key}"), env.fs_type(url)) == (b"2", "lake")

    def test_missing_part_of_adlfs_is_named(self, env, url, monkeypatch):
        monkeypatch.setattr(adlfs.AzureBlobFileSystem, "do_connect", lambda self: None)
        with pytest.raises(errors.UnimplementedError, match=r"service_client, which adlfs 20"):
            env.stat(url)

    def test_pickle_and_fork_and_exit(self, env, url, endpoint):
        env.write_file(f"{url}/parent", b"1")
        pickle.loads(pickle.dumps(env)).write_file(f"{url}/copy", b"")
        program = f"""if True:
            import os, sys, tfenv
            env = tfenv.Env(storage_options={{"az": {azure_options(endpoint)!r}}})
            env.stat("{url}")
            if not os.fork():
                env.copy_file("{url}/parent", "{url}/child")
                sys.exit()
            assert os.wait()[1] == 0 and env.read_file("{url}/child") == b"1"
        """
        command = [sys.executable, "-Wignore::DeprecationWarning", "-c", program]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert (done.returncode, done.stderr) == (0, "")
        assert env.get_children(url) == ["child", "copy", "parent"]

    def test_sas_without_the_right_to_list(self, endpoint, url):
        env = with_sas(endpoint, sas_token("rwd"), blocksize=1 << 16)
        env.recursively_create_dir(f"{url}/d")
        env.write_file(f"{url}/d/a", LARGE)
        env.copy_file(f"{url}/d/a", f"{url}/d/b", overwrite=False)
        env.rename_file(f"{url}/d/b", f"{url}/d/c")
        for name, mode in [("c", "ab"), ("x", "xb"), ("new", "ab")]:
            with env.open(f"{url}/d/{name}", mode) as file:
                file.write(b"end")
        assert env.read_file(f"{url}/d/c") == LARGE + b"end"
        assert env.is_directory(f"{url}/d")
        env.delete_file(f"{url}/d/a")
        with pytest.raises(errors.NotFoundError):
            env.read_file(f"{url}/d/a")
        with pytest.raises(errors.PermissionDeniedError):
            env.get_children(url)

    def test_sas_for_one_right_or_one_blob(self, proxy, rival, url, key):
        # The service says this, where Azurite has another code, for a token's wrong scope.
        proxy.on("comp=list", failure(403, "AuthenticationFailed"), times=math.inf)
        with_sas(proxy.endpoint, sas_token("w")).write_file(f"{url}/a", b"1")
        with_sas(proxy.endpoint, sas_token("w", blob=f"{key}/b")).write_file(f"{url}/b", b"2")
        assert with_sas(proxy.endpoint, sas_token("r")).read_file(f"{url}/b") == b"2"
        with_sas(proxy.endpoint, sas_token("d")).delete_file(f"{url}/b")
        with pytest.raises(errors.PermissionDeniedError):
            with_sas(proxy.endpoint, sas_token("r")).write_file(f"{url}/c", b"")
        assert rival.get_children(url) == ["a"]

    def test_rights_to_one_directory(self, env, proxy, url, key):
        # A hierarchical namespace can grant these, and Azurite cannot.
        outside = f"^(?!.*{key}(/|%2F)me(/|%2F))"
        env.write_file(f"{url}/me/f", b"1")
        proxy.on(outside, failure(403, "AuthorizationPermissionMismatch"), times=math.inf)
        assert env.is_directory(f"{url}/me") and env.file_exists(f"{url}/me")
        env.recursively_create_dir(f"{url}/me")
        env.recursively_create_dir(f"{url}/me/d")
        env.rename_file(f"{url}/me/f", f"{url}/me/d/f")
        env.delete_recursively(f"{url}/me/d")
        assert proxy.fired

    def test_wrong_credentials_are_not_absence(self, env, proxy, endpoint, url):
        wrong = connection_string(endpoint, "AccountKey=d3Jvbmc=")
        with pytest.raises(errors.PermissionDeniedError):
            env_with(connection_string=wrong).file_exists(url)
        with pytest.raises(errors.UnauthenticatedError, match="SAS token has expired"):
            with_sas(endpoint, sas_token("rl", hours=-1)).file_exists(url)
        proxy.on("HEAD", failure(403, "AuthenticationFailed"))
        with pytest.raises(errors.UnauthenticatedError):
            env.file_exists(url)

    def test_anonymous_reader(self, endpoint, rival):
        with azure_client(endpoint) as client:
            client.create_container(name := unique_name(), public_access="blob")
        rival.write_file(f"az://{name}/f", b"public")
        env = env_with(connection_string=f"BlobEndpoint={endpoint}/{ACCOUNT}", anon=True)
        assert env.read_file(f"az://{name}/f") == b"public"
        with pytest.raises(errors.NotFoundError):
            env.read_file(f"az://{name}/missing")

    @pytest.mark.parametrize(
        "action",
        [403, 500, "cut request", "stay silent", Reply(200, b"", {"bad header": ""})],
        ids=str,
    )
    def test_signature_is_never_shown(self, proxy, rival, url, caplog, action):
        token = sas_token("rwdl")
        env = with_sas(proxy.endpoint, token, deadline=0.6)
        rival.write_file(url, b"1")
        proxy.on("PUT|GET [^?]*/bucket/", action, times=math.inf)
        caplog.set_level(logging.DEBUG)
        shown = ""
        for call in (lambda: env.write_file(url, LARGE), lambda: env.copy_file(url, url + "2")):
            with pytest.raises(errors.OpError) as raised:
                call()
            error = raised.value
            shown += "".join(traceback.format_exception(error)) + repr(error.__cause__)
        assert f"PutBlob '{url}'" in caplog.text
        signature = token.partition("sig=")[2]
        assert max(signature.split("%"), key=len) not in shown + caplog.text


def bearer_token():
    """Make a token whose claims Azurite accepts. It does not check signatures."""
    now = int(time.time())
    claims = {"aud": "https://storage.azure.com", "iss": "https://sts.windows.net/tests/"}
    claims |= {"iat": now - 60, "nbf": now - 60, "exp": now + 3600, "oid": "me", "tid": "us"}
    parts = [json.dumps(part).encode() for part in ({"alg": "HS256", "typ": "JWT"}, claims, "")]
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


class Tokens:
    def __init__(self):
        self.threads = []

    def get_token(self, *scopes, **details):
        assert scopes == ("https://storage.azure.com/.default",)
        self.threads.append(threading.current_thread().name)
        return AccessToken(bearer_token(), int(time.time()) + 3600)


class AsyncTokens(Tokens):
    async def get_token(self, *scopes, **details):
        return super().get_token(*scopes, **details)


class TestOverTls:
    @pytest.fixture(scope="class")
    @staticmethod
    def certificates(tmp_path_factory):
        folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        server = authority.issue_cert("127.0.0.1")
        server.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        return folder

    @pytest.fixture(scope="class")
    @staticmethod
    def account(certificates):
        with azurite(certificates=certificates) as endpoint:
            host = endpoint.removeprefix("https://")
            yield {"account_name": ACCOUNT, "account_host": f"{host}/{ACCOUNT}"}

    @pytest.fixture(autouse=True)
    def _trust(self, certificates, monkeypatch):
        monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "ca.pem"))

    @pytest.mark.parametrize(
        "secret",
        [
            lambda: {"account_key": KEY},
            lambda: {"sas_token": sas_token("rwdl")},
            lambda: {"credential": sas_token("rwdl")},
            lambda: {"credential": AzureSasCredential(sas_token("rwdl"))},
            lambda: {"credential": AzureNamedKeyCredential(ACCOUNT, KEY)},
            lambda: {"credential": Tokens()},
            lambda: {"credential": AsyncTokens()},
        ],
        ids=["key", "sas", "sas-text", "sas-object", "named-key", "tokens", "async-tokens"],
    )
    def test_each_kind_of_credential(self, account, secret):
        env, url = env_with(**account, **secret()), f"az://bucket/{unique_name()}"
        env.write_file(f"{url}/a", b"1")
        env.rename_file(f"{url}/a", f"{url}/b")
        assert (env.get_children(url), env.read_file(f"{url}/b")) == (["b"], b"1")

    def test_token_is_fetched_once_and_off_the_shared_loop(self, account):
        env = env_with(**account, credential=(tokens := Tokens()))
        env.write_file("az://bucket/d/f", b"1")
        assert len(tokens.threads) == 1
        assert "fsspec" not in tokens.threads[0]

    def test_a_token_signs_links_with_one_delegated_key(self, account, caplog):
        env, url = env_with(**account, credential=Tokens()), f"az://bucket/{unique_name()}"
        with caplog.at_level(logging.DEBUG, "tfenv"):
            links = [env.signed_url(url, expires=seconds) for seconds in (60, 120, 86_400)]
        assert caplog.text.count("GetUserDelegationKey") == 2
        # Azurite does not know the newest form of such a link, so the SDK's own is the judge.
        query = dict(parse_qsl(urlsplit(links[1]).query))
        with BlobServiceClient(
            f"https://{account['account_host']}",
            Tokens(),
            connection_verify=os.environ["SSL_CERT_FILE"],
        ) as client:
            key = client.get_user_delegation_key(
                *(datetime.fromisoformat(query[k]) for k in ("skt", "ske"))
            )
        terms = {"user_delegation_key": key, "permission": "r", "expiry": query["se"]}
        assert dict(parse_qsl(generate_blob_sas(ACCOUNT, *url[5:].split("/"), **terms))) == query
        with pytest.raises(errors.InvalidArgumentError, match="7 days"):
            env.signed_url(url, expires=8 * 86_400)

    def test_untrusted_server(self, account, monkeypatch):
        monkeypatch.delenv("SSL_CERT_FILE")
        with pytest.raises(errors.UnauthenticatedError, match="certificate"):
            env_with(**account, account_key=KEY).stat("az://bucket/f")

    def test_service_principal(self, account, certificates, monkeypatch):
        token = {"access_token": bearer_token(), "expires_in": 3600, "token_type": "Bearer"}
        refusal = {"error": "invalid_client", "error_description": "Wrong secret"}
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificates / "server.pem")
        authority = Proxy("http://127.0.0.1:0")
        authority.socket = context.wrap_socket(authority.socket, server_side=True)
        for status, body in [(401, refusal), (200, token)]:
            reply = Reply(status, json.dumps(body).encode(), {"Content-Type": "application/json"})
            authority.on("POST /tenant/oauth2", reply)
        monkeypatch.setenv("AZURE_AUTHORITY_HOST", authority.endpoint.replace("http", "https"))
        options = {**account, "tenant_id": "tenant", "client_id": "id", "client_secret": "secret"}
        # aiohttp, which azure-identity uses, reads SSL_CERT_FILE only when it is imported.
        program = f"""if True:
            import tfenv
            env = tfenv.Env(storage_options={{"az": {options!r}}})
            try:
                env.stat("az://bucket/principal")
            except tfenv.errors.UnauthenticatedError as error:
                print(error)
            env.write_file("az://bucket/principal", b"1")
        """
        with authority:
            done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "Unclosed" not in done.stderr
        assert "Wrong secret" in done.stdout
