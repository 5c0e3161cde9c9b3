"""HTTP with time-outs, bounded retries, a size limit and a revalidated cache."""

import functools
import time
from collections.abc import Callable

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


@functools.cache
def _session() -> requests.Session:
    session = requests.Session()
    session.headers["User-Agent"] = f"vllm-tune/{__version__}"
    session.max_redirects = 5
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=RETRY))
    return session


def get(url: str, headers: dict[str, str] | None = None) -> tuple[requests.Response, str]:
    name, body = public_url(url), bytearray()
    deadline = time.monotonic() + DEADLINE_S
    # requests reads the whole body of a redirect, however long; closing it first prevents that.
    hooks = {"response": lambda response, **_: response.close() if response.is_redirect else None}
    try:
        with _session().get(
            url, headers=headers, timeout=TIMEOUT_S, stream=True, hooks=hooks
        ) as response:
            # read1 returns what has arrived, so a trickle cannot outlast the deadline.
            while len(body) <= MAX_BYTES and (chunk := response.raw.read1(1 << 16, True)):
                body += chunk
                if time.monotonic() > deadline:
                    raise TimeoutError
    except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
        raise UnreachableError(
            f"cannot reach {name} ({type(error).__name__})", "Check the address and the network."
        ) from None
    if not response.ok:
        is_passing = response.status_code >= 500 or response.status_code == 429
        kind = UnreachableError if is_passing else TuneError
        raise kind(f"{name} answered HTTP {response.status_code}", "Check the address.")
    return response, decode(bytes(body), name)


def get_cached(url: str, note: Callable[[str], None]) -> str:
    saved = cache.recall("http", url)
    try:
        response, text = get(url, saved and saved["conditions"])
    except UnreachableError as error:
        if not saved:
            raise
        note(f"{error.cause}; using the cached copy.")
        return str(saved["text"])
    if saved and response.status_code == 304:
        return str(saved["text"])
    if not text.lstrip().startswith("<"):  # a captive portal must not replace a good copy
        headers = response.headers
        conditions = {ask: headers[name] for name, ask in VALIDATORS.items() if name in headers}
        cache.remember("http", url, {"conditions": conditions, "text": text})
    return text
