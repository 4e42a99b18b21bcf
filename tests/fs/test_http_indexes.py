"""HTML indexes as directories."""

import gzip
import itertools
import threading

import pytest

from tests.support.proxy import Reply
from tests.support.servers import unique_name
from tests.support.website import HTML, Website, file
from tfenv import Env, errors
from tfenv.fs._clients.http import index


@pytest.fixture
def site():
    with Website() as site:
        yield site


def page(text):
    return Reply(200, text.encode(), HTML)


def test_which_links_are_entries(site):
    site.answer = page(f"""<!DOCTYPE html><link href="style.css"><!-- <a href="comment"> -->
        <script>let a = '<a href="script">'</script>
        <a href="../">up</a> <a href="?C=N">sort</a> <a href="#top">top</a> <a href="%2e%2e/">up</a>
        <a href="x/y">deep</a> <a href="http://[">bad</a> <a name="no target">1 < 2</a>
        <a href="//elsewhere.invalid/d=1/far">far</a> <a href="/other/f">beside</a>
        <A title="href='no' >" data-href=no HREF = 'a&amp;b'>a&amp;b</A> <a href=bare>bare</a>/
        <a href="/d%3d1/a%20b">a b</a> <a href="{site.url}/d=1/whole/">whole</a>
        <a href="./by-text"><b>by-text/</b></a> <a href="é">unclosed""")
    _, directories, files = next(Env().walk(f"{site.url}/d%3D1/"))
    assert (directories, files) == (["by-text", "whole"], ["a%20b", "a&b", "bare", "é"])


def test_options_for_links(site):
    secure = site.url.replace("http", "https")
    site.answer = page(f'<a href="a">a</a> <a href="{secure}/secure">s</a> {site.url}/bare <br>')

    def children(**options):
        return Env(storage_options={"http": options}).get_children(f"{site.url}/")

    assert children() == children(simple_links=False, same_scheme=True) == ["a"]
    assert children(simple_links=True) == ["a", "bare"]
    assert children(same_scheme=False) == ["a", "secure"]


def test_compressed_index(site):
    site.answer = Reply(200, gzip.compress(b"<a href=a>" * 99), HTML | {"Content-Encoding": "gzip"})
    assert Env().get_children(f"{site.url}/") == ["a"]


@pytest.mark.slow
def test_other_requests_go_on_while_a_large_index_is_parsed(site, monkeypatch):
    def links_after_another_request(text):
        other = threading.Thread(target=lambda: read.append(Env().read_file(f"{site.url}/f")))
        other.start()
        other.join(10)
        assert read == [b"data"]
        return links(text)

    read, links = [], index._links
    monkeypatch.setattr(index, "_links", links_after_another_request)
    names = [f"{number:0120}" for number in range(21_000)]
    site.first = [page("".join(f'<a href="{name}">{name}</a>\n' for name in names))]
    site.answer = file(b"data")
    assert len(site.first[0].body) > 5 << 20
    assert Env().get_children(f"{site.url}/") == names


@pytest.mark.slow
@pytest.mark.parametrize(
    "junk", ["<a ", "<!--", "<script>", "</", "<", "<a x='", "= ", " ", "<b>x", "&#", "<![", "x"]
)
def test_broken_page_is_parsed_in_one_pass(site, junk):
    # A parser that takes quadratic time would need far longer than a test is given.
    run = junk * ((2 << 20) // len(junk))
    site.answer = page(f"<a href=first>{run}<a {run}")
    assert Env().get_children(f"{site.url}/") == ["first"]


@pytest.mark.parametrize(
    "reply",
    [
        Reply(200, [], HTML | {"Content-Length": (32 << 20) + 1}),
        Reply(200, itertools.repeat(b" " * 65536), HTML),
        Reply(200, gzip.compress(bytes(33 << 20), 1), HTML | {"Content-Encoding": "gzip"}),
    ],
    ids=["announced", "endless", "compressed"],
)
def test_page_over_the_limit_is_refused(site, reply):
    site.answer = reply
    with pytest.raises(errors.ResourceExhaustedError, match="at most 32 MiB"):
        Env().get_children(f"{site.url}/")
    assert len(site.paths) == 1


@pytest.mark.parametrize(
    "tour",
    [
        lambda env, url: list(env.list_files(url)),
        lambda env, url: list(env.walk(url)),
        lambda env, url: env.get_matching_paths(f"{url}**"),
    ],
    ids=["list_files", "walk", "pattern"],
)
@pytest.mark.parametrize(("links", "requests"), [("a/ b/", 17), ("{0}/", 129)])
def test_index_that_leads_ever_deeper_is_an_error(site, tour, links, requests):
    def answer(request):
        if not request.path.endswith("/"):
            return Reply(301, b"", {"Location": request.path + "/"})
        names = links.format(len(site.paths)).split()
        return page("".join(f"<a href={name}>" for name in names))

    site.answer = answer
    with pytest.raises(errors.FailedPreconditionError, match="link to itself"):
        tour(Env(), f"{site.url}/")
    assert sum(path.endswith("/") for path in site.paths) == requests


def test_list_files(http_server):
    env, (address, served), top = Env(), http_server, unique_name()
    (served / top / "k=1 é/empty").mkdir(parents=True)
    (served / top / "k=1 é/100%.txt").write_bytes(b"four")
    (served / top / "none.json").touch()
    found = sorted(env.list_files(f"{address}/{top}"), key=lambda info: info.path)
    assert [(info.length, info.content_type, env.read_file(info.path)) for info in found] == [
        (4, "text/plain", b"four"),
        (0, "application/json", b""),
    ]
    with pytest.raises(errors.InvalidArgumentError, match="option params"):
        list(env.list_files(f"{address}/{top}/?token=1"))


def test_a_folder_whose_link_has_no_slash(site, tmp_path):
    answers = {
        "/d/": page('<a href="f">f</a> <a href="v1.2">v1.2</a> <a href="site.org">site.org</a>'),
        "/d/f": file(b"top"),
    }
    for name in ("v1.2", "site.org"):
        answers[f"/d/{name}"] = Reply(301, b"", {"Location": f"/d/{name}/"})
        answers[f"/d/{name}/"] = page('<a href="g.txt">g.txt</a>')
        answers[f"/d/{name}/g.txt"] = file(name.encode())

    def answer(request):
        found = answers[request.path]
        return found(request) if callable(found) else found

    site.answer, env = answer, Env()
    env.copy_tree(f"{site.url}/d/", tmp_path)
    copied = {str(path.relative_to(tmp_path)): path.read_text() for path in tmp_path.rglob("*/g*")}
    assert copied == {"v1.2/g.txt": "v1.2", "site.org/g.txt": "site.org"}
    assert len(list(env.list_files(f"{site.url}/d/"))) == 3
    assert "v1.2" in next(env.walk(f"{site.url}/d/"))[1]
