"""`known_hosts` files, each judged both by tfenv and by OpenSSH's own client."""

import subprocess
from contextlib import nullcontext

import paramiko
import pytest

from tests.support.openssh import KEY_TYPES, certify, make_key, openssh, program, public_key
from tfenv import Env, errors

TRUSTED, UNKNOWN, CHANGED, REVOKED = None, "is not known", "does not match", "is revoked"
FILES = {
    "exact": ("{name} {ed25519}", TRUSTED),
    "only ecdsa": ("{name} {ecdsa}", TRUSTED),
    "only rsa": ("{name} {rsa}", TRUSTED),
    "empty": ("", UNKNOWN),
    "list of names": ("a.test,{name},b.test {ed25519}", TRUSTED),
    "star": ("[127.0.*]:* {ed25519}", TRUSTED),
    "question mark": ("[127.0.0.?]:{port} {ed25519}", TRUSTED),
    "question mark is one character": ("[127.0.?]:{port} {ed25519}", UNKNOWN),
    "brackets are no class": ("127.0.0.[01] {ed25519}", UNKNOWN),
    "negated": ("*,!*127.0.0.1* {ed25519}", UNKNOWN),
    "another is negated": ("!a.test,* {ed25519}", TRUSTED),
    "negation alone": ("!a.test {ed25519}", UNKNOWN),
    "another port": ("[127.0.0.1]:1 {ed25519}", UNKNOWN),
    "no port": ("127.0.0.1 {ed25519}", TRUSTED),
    "no port, another key": ("127.0.0.1 {other}", UNKNOWN),
    "changed": ("{name} {other}", CHANGED),
    "old and new keys": ("{name} {other}\n{name} {ed25519}\n{name} {other}", TRUSTED),
    "several types": ("{name} {rsa}\n{name} {ecdsa}", TRUSTED),
    "spaces and comments": ("# hello\n\n \t{name}\t{ed25519} caf\xe9 au lait\r\n", TRUSTED),
    "commented out": ("#a,{name} {ed25519}", UNKNOWN),
    "junk": ("x\n@revoked\n|1|x {other}\n* ssh-rsa !\n* ssh-rsa AAAA\n{name} {ed25519}", TRUSTED),
    "damaged key": ("{name} ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAAQA=", UNKNOWN),
    "unknown marker": ("@trusted {name} {ed25519}", UNKNOWN),
    "revoked": ("{name} {ed25519}\n@revoked * {ed25519}", REVOKED),
    "revoked for another host": ("@revoked a.test {ed25519}\n{name} {ed25519}", TRUSTED),
    "another is revoked": ("@revoked * {other}\n{name} {ed25519}", TRUSTED),
    "authority": ("@cert-authority * {authority}", TRUSTED),
    "authority with no port": ("@cert-authority 127.0.0.1 {authority}", TRUSTED),
    "authority for other hosts": ("@cert-authority *.test {authority}", UNKNOWN),
    "authority with no marker": ("{name} {authority}", CHANGED),
    "host key as authority": ("@cert-authority * {ed25519}", UNKNOWN),
    "another authority": ("@cert-authority * {other}", UNKNOWN),
    "another authority, and the key": ("@cert-authority * {other}\n{name} {ed25519}", TRUSTED),
    "authority, and an old key": ("{name} {other}\n@cert-authority * {authority}", TRUSTED),
    "revoked authority": ("@cert-authority * {authority}\n@revoked * {authority}", REVOKED),
    "revoked authority, and the key": ("{name} {ed25519}\n@revoked * {authority}", REVOKED),
    "certified but revoked": ("@cert-authority * {authority}\n@revoked * {ed25519}", REVOKED),
}
FOR_HOST = ("-h", "-n", "127.0.0.1")
# The types of the host's key and the authority's, the flags of the signing, and the result.
CERTIFICATES = {
    "rsa by ecdsa": ("rsa", "ecdsa", FOR_HOST, TRUSTED),
    "ecdsa by rsa": ("ecdsa", "rsa", FOR_HOST, TRUSTED),
    "two names": ("ed25519", "ed25519", ("-h", "-n", "a.test,127.0.0.1"), TRUSTED),
    "sha-1": ("ed25519", "rsa", (*FOR_HOST, "-t", "ssh-rsa"), "algorithm not allowed"),
    "other host": ("ed25519", "ed25519", ("-h", "-n", "a.test"), "principal mismatch"),
    "for a user": ("ed25519", "ed25519", ("-n", "127.0.0.1"), UNKNOWN),
    "expired": ("ed25519", "ed25519", (*FOR_HOST, "-V", "-2d:-1d"), "expired"),
    "early": ("ed25519", "ed25519", (*FOR_HOST, "-V", "+1d:+2d"), "not yet valid"),
    "critical": ("ed25519", "ed25519", (*FOR_HOST, "-O", "critical:x=y"), UNKNOWN),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sshd")
    make_key(folder / "other")
    make_key(folder / "authority")
    for kind in KEY_TYPES:
        certify(make_key(folder / f"host_{kind}", kind), folder / "authority", *FOR_HOST)
    with openssh(folder) as server:
        yield server


def write_known_hosts(server, folder, template):
    keys = {kind: public_key(server.folder / f"host_{kind}") for kind in KEY_TYPES}
    keys |= {name: public_key(server.folder / name) for name in ("other", "authority")}
    port = server.options["port"]
    text = template.format(name=f"[127.0.0.1]:{port}", port=port, **keys)
    (folder / "hosts").write_bytes(text.encode("latin-1"))
    return folder / "hosts"


def connect(server, known_hosts, **more):
    env = Env(storage_options={"sftp": {**server.options, "known_hosts": known_hosts, **more}})
    assert env.is_directory(f"sftp://{server.folder}")


def check(server, known_hosts, refusal):
    options = server.options
    flags = f"""-F none -b /dev/null -P {options["port"]} -i {options["key_filename"]}
        -oUserKnownHostsFile={known_hosts} -oGlobalKnownHostsFile=/dev/null -oIdentityAgent=none
        -oStrictHostKeyChecking=yes -oUpdateHostKeys=no -oKexAlgorithms=curve25519-sha256"""
    real = subprocess.run([program("sftp"), *flags.split(), "127.0.0.1"], capture_output=True)
    assert (real.returncode == 0) == (refusal is TRUSTED), real.stderr
    if refusal is TRUSTED:
        connect(server, known_hosts)
    else:
        with pytest.raises(errors.UnauthenticatedError, match=refusal):
            connect(server, known_hosts)


@pytest.mark.parametrize("case", FILES)
def test_file(server, tmp_path, case):
    template, refusal = FILES[case]
    check(server, write_known_hosts(server, tmp_path, template), refusal)


@pytest.mark.parametrize(("name", "refusal"), [("{name}", TRUSTED), ("a.test", UNKNOWN)])
def test_hashed_name(server, tmp_path, name, refusal):
    file = write_known_hosts(server, tmp_path, name + " {rsa}\n")
    subprocess.run([program("ssh-keygen"), "-H", "-f", file], check=True, capture_output=True)
    assert file.read_text().startswith("|1|")
    check(server, file, refusal)


def test_line_without_the_port_does_not_excuse_a_changed_key(server, tmp_path):
    other = public_key(server.folder / "other")
    with openssh(tmp_path) as plain:
        text = f"127.0.0.1 {public_key(tmp_path / 'host_ed25519')}\n[127.0.0.1]:* {other}"
        (tmp_path / "hosts").write_text(text)
        check(plain, tmp_path / "hosts", CHANGED)


@pytest.mark.parametrize("case", CERTIFICATES)
def test_certificate(tmp_path, case):
    kind, authority_kind, flags, refusal = CERTIFICATES[case]
    authority = make_key(tmp_path / "authority", authority_kind)
    certify(make_key(tmp_path / "host_key", kind), authority, *flags)
    (tmp_path / "hosts").write_text(f"@cert-authority * {public_key(authority)}")
    with openssh(tmp_path) as server:
        check(server, tmp_path / "hosts", refusal)


@pytest.mark.parametrize(
    ("names", "refusal"), [((), "no principals"), (("-n", "127.0.*"), TRUSTED)]
)
def test_certificate_names_as_todays_openssh_judges_them(tmp_path, names, refusal):
    authority = make_key(tmp_path / "authority")
    certify(make_key(tmp_path / "host_key"), authority, "-h", *names)
    (tmp_path / "hosts").write_text(f"@cert-authority * {public_key(authority)}")
    expected = (
        pytest.raises(errors.UnauthenticatedError, match=refusal) if refusal else nullcontext()
    )
    with openssh(tmp_path) as server, expected:
        connect(server, tmp_path / "hosts")


def test_usual_file_and_case_of_names(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    write_known_hosts(server, tmp_path, "[LOCALhost]:* {rsa}").rename(tmp_path / ".ssh/known_hosts")
    connect(server, None, host="localHOST")


def test_policy_decides_only_on_unknown_hosts(server, tmp_path):
    class Asking(paramiko.MissingHostKeyPolicy):
        pass

    empty = write_known_hosts(server, tmp_path, "")
    for policy in ("auto_add", None, paramiko.AutoAddPolicy()):
        connect(server, empty, host_key_policy=policy)
    with pytest.warns(UserWarning, match=UNKNOWN):
        connect(server, empty, host_key_policy="warning")
    for policy in ("reject", paramiko.RejectPolicy):
        with pytest.raises(errors.UnauthenticatedError, match=UNKNOWN):
            connect(server, empty, host_key_policy=policy)
    for policy in ("yes", Asking()):
        with pytest.raises(errors.InvalidArgumentError, match="host_key_policy"):
            connect(server, empty, host_key_policy=policy)
    for case in ("no port, another key", "another authority"):
        connect(server, write_known_hosts(server, tmp_path, FILES[case][0]), host_key_policy=None)
    for template, refusal in (FILES["changed"], FILES["revoked"]):
        with pytest.raises(errors.UnauthenticatedError, match=refusal):
            connect(server, write_known_hosts(server, tmp_path, template), host_key_policy=None)


def test_disabled_algorithms_stay_disabled(server, tmp_path):
    file = write_known_hosts(server, tmp_path, "{name} {ecdsa}\n@revoked * {other}")
    with pytest.raises(errors.UnauthenticatedError, match="No matching"):
        connect(server, file, disabled_algorithms={"keys": ["ecdsa-sha2-nistp256"]})
