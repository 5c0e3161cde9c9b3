import json
import socket
import threading
import time
from pathlib import Path

import pytest
from support import catalogue_pages, web_server

from vllm_tune.catalogue import http
from vllm_tune.errors import UnreachableError

CONVERT = "convert --model org/Model --hardware h100 --api-base"


@pytest.mark.parametrize("bad", ["", "{", "[]", '{"error": "busy"}', "Service Unavailable"])
def test_a_bad_reply_does_not_replace_the_cached_catalogue(cli, bad):
    pages = {link: json.dumps(page) for link, page in catalogue_pages().items()}
    with web_server(lambda request: (200, {}, pages.get(request.path, bad))) as url:
        assert cli(CONVERT, url).status == 0
        pages.clear()
        for _ in range(2):
            result = cli(CONVERT, url)
            assert (result.status, "cached copy" in result.err) == (0, True)


@pytest.mark.parametrize("damage", ["[1]", '{"text": 1}', '{"text": "x", "conditions": {}}', "\0"])
def test_a_damaged_cache_counts_as_none(cli, monkeypatch, tmp_path, damage):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with web_server(lambda request: (200, {}, json.dumps(catalogue_pages()[request.path]))) as url:
        cli(CONVERT, url)
        files = list(Path("cache").rglob("*.json"))
        for path in files:
            path.write_text(damage)
        assert (len(files), cli(CONVERT, url).status) == (3, 0)


def test_a_redirect_to_another_origin_is_named_and_not_followed(cli):
    asked = []
    with (
        web_server(lambda request: (asked.append(request) or 200, {}, "{}")) as other,
        web_server(lambda _: (302, {"Location": f"{other}/r.json"}, "")) as url,
    ):
        result = cli("convert", f"{url}/r.json")
    assert (result.status, other in result.err, asked) == (1, True, [])


def test_dripping_headers_meet_the_deadline(monkeypatch):
    monkeypatch.setattr(http, "DEADLINE_S", 0.2)
    done = threading.Event()

    def drip(server):
        with server.accept()[0] as client:
            client.sendall(b"HTTP/1.1 200 OK\r\nX-Slow: ")
            while not done.wait(0.02):
                client.sendall(b"a")

    with socket.create_server(("127.0.0.1", 0)) as server:
        (thread := threading.Thread(target=drip, args=(server,))).start()
        began = time.monotonic()
        with pytest.raises(UnreachableError, match="TimeoutError"):
            http.get(f"http://127.0.0.1:{server.getsockname()[1]}/")
        done.set(), thread.join()
    assert time.monotonic() - began < 3
