"""Signed links, followed by plain `urllib`."""

import base64
import datetime
import hashlib
import json
import logging
import time
import urllib.error
import urllib.request
from urllib.parse import parse_qsl, quote, urlsplit

import pytest

from tests.support import azurite
from tests.support.proxy import Proxy, Reply
from tests.support.servers import gcs_options, s3_options, unique_name
from tests.support.wrappers import Unchanged, watching, wrap
from tfenv import Env, errors
from tfenv.fs import CachingFileSystem, RetryingFileSystem
from tfenv.testing import FakeEnv

AWKWARD = ["plain", "a b+c&d=e", "50%25 ?#[1]", "Zoë/日本語 😀", "~!*'();:@$,", 'q"<>^`{|}']
WEEK = 7 * 24 * 3600
NOWHERE = "http://127.0.0.1:1"


def follow(link, data=None, headers=None):
    """Return the status, the body and the headers. Azure needs that header for an upload."""
    headers = {} if data is None else {"x-ms-blob-type": "BlockBlob", **(headers or {})}
    request = urllib.request.Request(link, data, headers, method="GET" if data is None else "PUT")
    try:
        with urllib.request.urlopen(request) as reply:
            return reply.status, reply.read(), reply.headers
    except urllib.error.HTTPError as refusal:
        with refusal:
            return refusal.code, b"", refusal.headers


@pytest.fixture(params=["fake-s3", "fake-gs", "fake-az", "minio", "azurite"])
def store(request):
    if request.param == "minio":
        options, scheme = request.getfixturevalue("plain_minio").options(), "s3"
    elif request.param == "azurite":
        options, scheme = azurite.azure_options(request.getfixturevalue("azurite_endpoint")), "az"
    else:
        return FakeEnv(), f"{request.param[-2:]}://bucket/d"
    return Env(storage_options={scheme: options}), f"{scheme}://bucket/{unique_name()}"


def test_links_work_for_awkward_names(store):
    env, top = store
    for name in AWKWARD:
        url = f"{top}/{name}"
        assert follow(env.signed_url(url))[0] == 404
        assert follow(env.signed_url(url, method="PUT"), name.encode())[0] in (200, 201)
        assert env.read_file(url) == name.encode()
        assert follow(env.signed_url(url, expires=datetime.timedelta(days=7)))[1] == name.encode()


def test_a_download_has_the_objects_headers_and_the_links_type(store):
    env, top = store
    env.write_file(f"{top}/f", b"1", content_type="a/b", headers={"Cache-Control": "max-age=5"})
    headers = follow(env.signed_url(f"{top}/f"))[2]
    assert (headers["Content-Type"], headers["Cache-Control"]) == ("a/b", "max-age=5")
    asked = "text/csv; charset=utf-8"
    assert follow(env.signed_url(f"{top}/f", content_type=asked))[2]["Content-Type"] == asked


def test_an_upload_is_held_to_its_type_or_the_link_is_refused(store):
    env, top = store
    if top.startswith("az"):
        with pytest.raises(errors.UnimplementedError, match="content_type"):
            env.signed_url(f"{top}/f", method="PUT", content_type="image/png")
        return
    link = env.signed_url(f"{top}/f", method="PUT", content_type="image/png")
    assert follow(link, b"1", {"Content-Type": "text/html"})[0] == 403
    assert follow(link, b"2", {"Content-Type": "image/png"})[0] == 200
    assert env.file_info(f"{top}/f").content_type == "image/png"


def test_a_changed_or_expired_link_is_refused(store):
    env, top = store
    for name in ("mine", "secret"):
        env.write_file(f"{top}/{name}", b"old")
    link, brief = env.signed_url(f"{top}/mine"), env.signed_url(f"{top}/mine", expires=1)
    assert follow(link.replace("/mine", "/secret"))[0] == 403
    assert follow(link, b"new")[0] == 403
    assert follow(env.signed_url(f"{top}/mine", method="PUT"))[0] == 403
    env.sleep(2.1)
    assert (follow(brief)[0], follow(link)[:2]) == (403, (200, b"old"))
    longer = brief.replace("Expires=1&", "Expires=9999&").replace("se=20", "se=21")
    longer = longer.replace("tfenv-expires=", "tfenv-expires=9")
    assert longer != brief and follow(longer)[0] == 403


def test_no_link_shows_in_a_log_or_an_error(store, caplog):
    env, top = store
    with caplog.at_level(logging.DEBUG):
        link = env.signed_url(f"{top}/absent")
        with pytest.raises(errors.NotFoundError) as raised:
            Env().read_file(link)
    query = dict(parse_qsl(urlsplit(link).query))
    signature = query.get("sig") or query["X-Amz-Signature"]
    shown = caplog.text + repr(raised.value) + repr(raised.value.__cause__)
    assert "absent" in caplog.text
    assert signature not in shown and quote(signature) not in shown


@pytest.mark.parametrize(
    ("path", "given", "error", "words"),
    [
        ("s3://bucket/f", {"expires": WEEK + 1}, errors.InvalidArgumentError, "7 days"),
        ("gs://bucket/f", {"expires": WEEK + 1}, errors.InvalidArgumentError, "7 days"),
        ("az://bucket/f", {"expires": 1e12}, errors.InvalidArgumentError, "100 years"),
        ("s3://bucket/f", {"expires": 0.5}, errors.InvalidArgumentError, "a second or more"),
        ("s3://bucket/f", {"expires": -1}, errors.InvalidArgumentError, "negative"),
        ("s3://bucket/f", {"method": "DELETE"}, errors.InvalidArgumentError, "'GET' or 'PUT'"),
        (
            "s3://bucket/f",
            {"content_type": "a/b\r\nX: y"},
            errors.InvalidArgumentError,
            "content_type",
        ),
        ("s3://bucket", {}, IsADirectoryError, "s3://b"),
        ("s3://bucket/d/", {}, IsADirectoryError, "s3://b"),
        ("/tmp/f", {}, errors.UnimplementedError, "Only S3"),
        ("memory://f", {}, errors.UnimplementedError, "Only S3"),
    ],
)
def test_bad_requests(fake_env, path, given, error, words):
    with pytest.raises(error, match=words):
        fake_env.signed_url(path, **given)


def test_the_fakes_azure_needs_the_header_that_azure_does(fake_env):
    link = fake_env.signed_url("az://bucket/f", method="PUT")
    with pytest.raises(urllib.error.HTTPError, match="400"):
        urllib.request.urlopen(urllib.request.Request(link, b"data", method="PUT"))


def test_a_link_never_goes_round_a_users_override(fake_env):
    fake_env.write_file(url := "s3://bucket/f", b"data")
    wrap(fake_env, "s3", Unchanged, CachingFileSystem, RetryingFileSystem)
    wrap(fake_env, "s3", lambda fs: watching(fs, ["open_write"]))
    assert follow(fake_env.as_fsspec("s3").sign("bucket/f"))[1] == b"data"
    with pytest.raises(errors.UnimplementedError, match=r"Watching\.open_write"):
        fake_env.signed_url(url, method="PUT")


CUSTOMER_KEY = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}
SAS_ONLY = {"connection_string": azurite.connection_string(NOWHERE, "SharedAccessSignature=sig=x")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "options", "error", "words"),
    [
        ("s3", {"endpoint_url": NOWHERE, "anon": True}, errors.UnauthenticatedError, "anonymous"),
        (
            "s3",
            s3_options(NOWHERE, s3_additional_kwargs=CUSTOMER_KEY),
            errors.FailedPreconditionError,
            "SSECustomerKey",
        ),
        ("gs", gcs_options(NOWHERE), errors.UnauthenticatedError, "service account"),
        ("az", SAS_ONLY, errors.UnauthenticatedError, "account's key"),
    ],
    ids=["s3", "customer-key", "gs", "az"],
)
def test_credentials_that_cannot_sign(scheme, options, error, words):
    with pytest.raises(error, match=words):
        Env(storage_options={scheme: options}).signed_url(f"{scheme}://bucket/f")


@pytest.mark.slow
def test_a_link_has_the_newest_keys_of_their_file(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file := tmp_path / "credentials"))
    env = Env(storage_options={"s3": {"endpoint_url": NOWHERE, "profile": "mine"}})
    for key in ("first", "second"):
        file.write_text(f"[mine]\naws_access_key_id={key}\naws_secret_access_key=secret\n")
        assert f"X-Amz-Credential={key}" in env.signed_url("s3://bucket/f")


def test_an_upload_to_minio_cannot_skip_what_the_options_add(plain_minio):
    added = {"StorageClass": "REDUCED_REDUNDANCY", "ChecksumAlgorithm": "SHA256"}
    options = plain_minio.options(s3_additional_kwargs=added, requester_pays=True)
    env, key = Env(storage_options={"s3": options}), unique_name()
    link = env.signed_url(f"s3://bucket/{key}", method="PUT")
    assert "x-amz-request-payer=requester" in link and follow(link, b"1")[0] in (400, 403)
    assert follow(link, b"2", {"x-amz-storage-class": "REDUCED_REDUNDANCY"})[0] == 200
    stored = plain_minio.client().head_object(Bucket="bucket", Key=key)
    assert stored["StorageClass"] == "REDUCED_REDUNDANCY"
    assert follow(env.signed_url(f"s3://bucket/{key}"))[1] == b"2"


@pytest.mark.slow
class TestGcs:
    """No GCS server checks links here, so this follows Google's page on the V4 signing process."""

    ACCOUNT = "signer@project.iam.example"

    @pytest.fixture(scope="class")
    @staticmethod
    def private_key():
        from cryptography.hazmat.primitives.asymmetric import rsa

        return rsa.generate_private_key(65537, 2048)

    @staticmethod
    def scheme():
        from cryptography.hazmat.primitives import hashes
        from cryptography.hazmat.primitives.asymmetric import padding

        return padding.PKCS1v15(), hashes.SHA256()

    def text_to_sign(self, link, method, key, headers):
        """Return that text, the signature and the rest of the query."""
        parts = urlsplit(link)
        query = dict(parse_qsl(parts.query))
        signature, moment = bytes.fromhex(query.pop("X-Goog-Signature")), query["X-Goog-Date"]
        headers, scope = (
            {**headers, "host": parts.netloc},
            f"{moment[:8]}/auto/storage/goog4_request",
        )
        assert parts.path == "/bucket/" + quote(key, safe="/~")
        assert query["X-Goog-Credential"] == f"{self.ACCOUNT}/{scope}"
        assert query["X-Goog-SignedHeaders"] == ";".join(sorted(headers))
        assert abs(datetime.datetime.fromisoformat(moment).timestamp() - time.time()) < 300
        request = [method, parts.path]
        request += ["&".join(f"{name}={quote(query[name], safe='~')}" for name in sorted(query))]
        request += ["".join(f"{name}:{headers[name]}\n" for name in sorted(headers))]
        request += [query["X-Goog-SignedHeaders"], "UNSIGNED-PAYLOAD"]
        digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
        return "\n".join(["GOOG4-RSA-SHA256", moment, scope, digest]).encode(), signature, query

    def test_a_service_accounts_key_signs_as_published(self, private_key):
        from google.auth.crypt import RSASigner
        from google.oauth2.service_account import Credentials

        credentials = Credentials(RSASigner(private_key), self.ACCOUNT, f"{NOWHERE}/token")
        credentials.token = "at hand"
        options = gcs_options(NOWHERE, token=credentials, requester_pays="payer")
        env = Env(storage_options={"gs": options})
        for key in AWKWARD:
            for method, headers in [("GET", {}), ("PUT", {"content-type": "a/b"})]:
                url = f"gs://bucket/{key}"
                link = env.signed_url(url, method=method, expires=90, content_type="a/b")
                text, signature, query = self.text_to_sign(link, method, key, headers)
                private_key.public_key().verify(signature, text, *self.scheme())
                assert link.startswith(NOWHERE)
                assert (query["X-Goog-Expires"], query["userProject"]) == ("90", "payer")
                assert query.get("response-content-type") == (None if headers else "a/b")

    def test_an_account_with_no_key_asks_the_iam_service(self, monkeypatch):
        from google.auth import credentials, iam

        class OfTheMachine(credentials.Credentials):
            service_account_email = "default"

            def refresh(self, request):
                self.token, self.service_account_email = "token", TestGcs.ACCOUNT

        with Proxy(NOWHERE) as service:
            monkeypatch.setattr(iam, "_IAM_SIGN_ENDPOINT", service.endpoint + "/{}:signBlob")
            signed = {"signedBlob": base64.b64encode(b"signature").decode()}
            service.on("POST", Reply(200, json.dumps(signed).encode()))
            service.on("POST", 403)
            env = Env(storage_options={"gs": gcs_options(NOWHERE, token=OfTheMachine())})
            link = env.signed_url("gs://bucket/f")
            assert self.text_to_sign(link, "GET", "f", {})[1] == b"signature"
            with pytest.raises(errors.UnauthenticatedError, match="signBlob"):
                env.signed_url("gs://bucket/f")
        assert service.requests == [f"POST /{self.ACCOUNT}:signBlob"] * 2
