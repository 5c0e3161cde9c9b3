"""Tell a secret by its name or its shape, and keep it out of what we print."""

import functools
import re
from collections.abc import Iterable, Iterator

from vllm_tune.settings.launch import TRUTH
from vllm_tune.settings.placeholders import DEFERRED

# A name's last word, or the end of it.
SECRET_WORDS = (
    *(
        "pass",
        "pwd",
        "pw",
        "key",
        "keys",
        "credential",
        "credentials",
        "cred",
        "creds",
        "auth",
        "pat",
    ),
    *("authorization", "cookie", "dsn", "headers", "pin", "salt", "sas", "sig", "signature"),
    *("webhook", "conn_str", "conn_string", "connection_str", "connection_string"),
)
SECRET_ENDINGS = ("token", "secret", "password", "passwd", "passphrase", "apikey", "apikeys")
# A model's tokens, and other names that only end like a secret's.
NOT_SECRET = (
    r"(^|_)(per|.os|pad|unk|start|end|stop|sep|mask|image|special|first|output)_token$"
    r"|(allowed|id)_headers$|(ad|on)_pass$"
)
# Most text has none of these, and is spared the cost of the patterns.
SHAPE_HINTS = ("hf_", "sk-", "gh", "AKIA", "eyJ", "earer", "@", "sshpass", " -u ")
NAME_HINTS = (*(word.rpartition("_")[2] for word in SECRET_WORDS), *SECRET_ENDINGS)
SECRET_SHAPE = (
    r"\bhf_[A-Za-z0-9]{20,}|\bsk-[\w-]{16,}|\bgh[pousr]_\w{20,}|\bAKIA[A-Z0-9]{16}\b"
    r"|\beyJ[\w-]{10,}\.[\w.-]{10,}|(?:(?<=[Bb]earer )|(?<=Bearer%20))[\w.~+/=-]{8,}"
    # Whatever comes before a host's name, with or without a scheme.
    r"|(?<=://)[^/\s'\"]+(?=@)|(?<![^\s='\"])[\w.-]{1,64}:[^\s/@'\"]{1,256}(?=@(?!sha256)\w)"
    r"|(?<=://)[\w.-]+:(?!\d+/)[^\s'\"]+(?=@)|(?<=sshpass -p )\S+|(?<= -u )[\w.-]+:(?!\d+\s|\$)\S+"
)
_QUOTED = r"""'[^'\n]*'|\\?"[^"\n]*\""""
_ITEM = rf"""{_QUOTED}|[^\s,;&}}\]'"`]+"""
NAMED_VALUE = (
    rf"""(?<![\w.-])(?P<name>[\w.-]{{0,80}}?(?i:{"|".join(NAME_HINTS)}))\b\\?['"]?(?:"""
    # As a block list, as the item after a flag, as a flag's words, or after `=` or `:`.
    rf"(?P<block>:(?:[ \t]*\n[ +-]?[ \t]*- .*)+)"
    rf"""|(?:[ \t]*\n[ +-]?[ \t]*(?:-|value:) |, *(?:['"]?value['"]?: *)?)(?P<next>{_ITEM})"""
    rf"|(?P<words>(?: +(?![-=:\\])(?:{_ITEM})){{1,16}})"
    rf"| *(?P<sign>[=:]) *(?P<value>\[[^\]]*\]|(?:Bearer |Basic |Token )?(?:{_ITEM})))"
)
# A variable such as TOKEN_PROD, with a value that is no number, switch, choice or path.
QUALIFIED = (
    r"(?<![A-Z])(?:TOKEN|SECRET|PASSWORD|API_KEY)_(?!\w*(?:NAME|URL)=)[A-Z0-9_]{1,60}=[\"']?"
    r"(\w(?=[^\s\"']{0,256}[a-z])[^\s\"']{7,})"
)
MASK = "***"


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", "_", name).strip("_").lower()


@functools.lru_cache(maxsize=1024)
def is_secret_name(name: str) -> bool:
    words = snake_case(name).rstrip("0123456789_")
    endings = (*SECRET_ENDINGS, *(f"_{word}" for word in SECRET_WORDS))
    return f"_{words}".endswith(endings) and name != "PWD" and not re.search(NOT_SECRET, words)


def is_innocent_name(name: str) -> bool:
    words = snake_case(name).split("_")
    return not any(is_secret_name("_".join(words[:end])) for end in range(1, len(words) + 1))


def public_url(url: str) -> str:
    """`url` without the parts that may hold credentials: the user, and the query."""
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", url, flags=re.DOTALL)


def secret_spans(text: str) -> Iterator[tuple[int, int]]:
    for shape in re.finditer(SECRET_SHAPE, text) if any(h in text for h in SHAPE_HINTS) else ():
        if not re.fullmatch(r"([\w.-]*:)?\$\{?\w+\}?", shape[0]) and not DEFERRED.search(shape[0]):
            yield shape.span()
    yield from (match.span(1) for match in re.finditer(QUALIFIED, text)) if "=" in text else ()
    words = re.findall("[a-z]+", text.lower())
    if not any(word.endswith(NAME_HINTS) for word in words):
        return
    position = 0
    while match := re.compile(NAMED_VALUE).search(text, position):
        position = match.end("name")
        if not _is_prose(match) and is_secret_name(match["name"]):
            yield from _values(match)


def _is_prose(match: re.Match[str]) -> bool:
    name, before = match["name"], match.string[max(match.start() - 2, 0) : match.start()]
    if match["words"] or match["next"]:
        return not (name.startswith("--") or re.search(r"""\bvalue['"]?:""", match[0]))
    is_in_sentence = name.isalpha() and name.islower() and re.fullmatch(r"\w ", before)
    return match["sign"] == ":" and bool(is_in_sentence)


def _values(match: re.Match[str]) -> Iterator[tuple[int, int]]:
    group = match.lastgroup or 0
    items = re.compile(rf"(?<=- )(?!- )(?:{_ITEM})" if group == "block" else rf"(?!\[)(?:{_ITEM})")
    start, end = match.span(group)
    if match["sign"] == "=" and re.fullmatch(r"[A-Z0-9_]+|--.*", match["name"]):
        # A variable's value is one word, whatever marks are in it.
        end = next(re.compile(r"[,;]?(?=[\s'\"`\\]|$)").finditer(match.string, end)).start()
        items = re.compile(rf"{_QUOTED}|(?!\[)[^\s'\"]+") if match["value"][0] != "[" else items
    for item in items.finditer(match.string, start, end):
        value = item[0].strip("\\'\"")
        is_count = match["name"].endswith("token") and value.isdecimal() and len(value) < 7
        is_blank = re.match("[$`<{*\ufdd0-\ufdd3]|--|(None|null|VALUE|Bearer|Basic|Token|)$", value)
        if not (is_count or is_blank or value.lower() in TRUTH):
            start = item.start() + item[0].index(value)
            yield start, start + len(value)


def secrets_in(text: str) -> set[str]:
    return {text[start:end] for start, end in secret_spans(text)}


def redact(text: str, known: Iterable[str] = ()) -> str:
    """Any text, made safe to print. A secret is masked wherever it recurs, as are `known` ones."""
    spans = list(secret_spans(text))
    recurring = {text[start:end] for start, end in spans if end - start >= 8}
    for secret in filter(None, recurring.union(known)):
        alone = rf"(?<![\w-]){re.escape(secret)}(?![\w-])" if len(secret) < 8 else re.escape(secret)
        spans += (match.span() for match in re.finditer(alone, text))
    parts, position = [], 0
    for start, end in sorted(spans):
        parts += [text[position:start], MASK] if start >= position else []
        position = max(position, end)
    return "".join([*parts, text[position:]])
