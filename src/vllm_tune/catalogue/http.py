"""HTTP with time-outs, bounded retries, a size limit and a revalidated cache."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from urllib.parse import urljoin, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter

from vllm_tune import __version__
from vllm_tune.documents import cache
from vllm_tune.documents.text import MAX_BYTES, decode
from vllm_tune.errors import TuneError, UnreachableError
from vllm_tune.settings.secrets import public_url

TIMEOUT_S = (5, 10)
DEADLINE_S = 30
RETRY = urllib3.Retry(
    total=2,
    read=1,
    backoff_factor=0.25,
    status_forcelist=(429, 500, 502, 503, 504),
    respect_retry_after_header=False,
    raise_on_status=False,
)
VALIDATORS = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}
Reply = tuple[requests.Response, bytes]


@functools.cache
def _session() -> requests.Session:
    session = requests.Session()
    session.headers["User-Agent"] = f"vllm-tune/{__version__}"
    session.max_redirects = 5
    session.hooks["response"].append(_check_redirect)
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=RETRY))
    return session


def _check_redirect(response: requests.Response, **_: object) -> None:
    if not response.is_redirect:
        return
    response.close()  # requests would read the whole body of a redirect, however long
    target = urljoin(response.url, response.headers["Location"])
    old, new = urlsplit(response.url), urlsplit(target)
    is_same_origin = (old.scheme, old.hostname, old.port) == (new.scheme, new.hostname, new.port)
    is_upgrade = (new.scheme, new.hostname, new.port) == ("https", old.hostname, None)
    if not (is_same_origin or is_upgrade):
        raise TuneError(
            f"{public_url(response.url)} redirects to another site, {public_url(target)}",
            "If you trust that address, give it instead.",
        )


def _fetch(url: str, headers: dict[str, str] | None, reply: Future[Reply]) -> None:
    body = bytearray()
    try:
        with _session().get(url, headers=headers, timeout=TIMEOUT_S, stream=True) as response:
            while len(body) <= MAX_BYTES and not reply.cancelled():
                if not (chunk := response.raw.read1(1 << 16, True)):
                    break
                body += chunk
        if not reply.cancelled():
            reply.set_result((response, bytes(body)))
    except Exception as error:
        if not reply.cancelled():
            reply.set_exception(error)


def get(url: str, headers: dict[str, str] | None = None) -> tuple[requests.Response, str]:
    name, reply = public_url(url), Future[Reply]()
    # A socket's time-out starts again with each byte, so only another thread can keep a deadline.
    thread = threading.Thread(target=_fetch, args=(url, headers, reply), daemon=True)
    thread.start()
    thread.join(DEADLINE_S)
    try:
        if reply.cancel():
            raise TimeoutError
        response, body = reply.result()
    except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
        raise UnreachableError(
            f"cannot reach {name} ({type(error).__name__})", "Check the address and the network."
        ) from None
    if not response.ok:
        is_passing = response.status_code >= 500 or response.status_code == 429
        kind = UnreachableError if is_passing else TuneError
        raise kind(f"{name} answered HTTP {response.status_code}", "Check the address.")
    return response, decode(body, name)


def get_cached(url: str, note: Callable[[str], None], verify: Callable[[str], object]) -> str:
    """`verify` raises for a text that is of no use, which then never replaces a good copy."""
    saved, conditions = _recall(url, verify)
    response = None
    try:
        response, text = get(url, conditions)
        if saved and response.status_code == 304:
            return saved
        verify(text)
    except TuneError as error:
        if not saved or (response is None and not isinstance(error, UnreachableError)):
            raise
        note(f"{error.cause}; using the cached copy.")
        return saved
    headers = response.headers
    conditions = {ask: headers[name] for name, ask in VALIDATORS.items() if name in headers}
    cache.remember("http", url, {"conditions": conditions, "text": text})
    return text


def _recall(url: str, verify: Callable[[str], object]) -> tuple[str, dict[str, str]]:
    """The cached text and the headers that revalidate it. A damaged copy counts as none."""
    match cache.recall("http", url):
        case {"text": str(text), "conditions": dict(conditions)}:
            try:
                verify(text)
            except TuneError:
                return "", {}
            asks = ((ask, conditions.get(ask)) for ask in VALIDATORS.values())
            return text, {ask: value for ask, value in asks if isinstance(value, str)}
    return "", {}
