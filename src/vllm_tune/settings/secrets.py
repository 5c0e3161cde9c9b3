"""Recognise secrets, and replace them with variables that the user supplies at launch."""

import re
from collections.abc import Iterator

from vllm_tune.settings.launch import Launch, Origin, Setting, Value, show, variable
from vllm_tune.settings.placeholders import MARKED, map_text, mark, names_in, placeholder, unmark
from vllm_tune.settings.values import parse_nested

# vLLM reads these variables when the flags are absent.
FLAG_VARIABLES = {"api-key": "VLLM_API_KEY", "hf-token": "HF_TOKEN"}
SECRET_WORDS = (
    r"(?:(?<!per_)(?<!os_)(?<!pad_)(?<!unk_)token|secret|passw(?:or)?d|passphrase|credentials"
    r"|authorization|(?:api|access|secret|private|account|license)[_-]?keys?)"
)
SECRET_NAME = re.compile(rf"(?:^|[_.-]){SECRET_WORDS}$", re.IGNORECASE)
SECRET_TEXT = re.compile(
    r"\bhf_[A-Za-z0-9]{20,}|\bsk-[\w-]{16,}|\bgh[pousr]_\w{20,}"
    r"|(?<=://)[^/\s:@]*:[^/\s@]+(?=@)|(?<=[Bb]earer )[\w.~+/=-]{8,}"
    r"|(?:(?<=[?&]token=)|(?<=[?&]sig=)|(?<=Signature=))[^&\s]+"
)
ASSIGNED_SECRET = re.compile(
    rf"""(\b\w{{0,40}}{SECRET_WORDS}['"]?(?:\s*[=:]\s*|(?<=-key) |(?<=-token) ))"""
    r"""(\[[^\]]*\]|'[^']*'|"[^"]*"|[^\s,}]+)""",
    re.IGNORECASE,
)
REASON = "a secret is never written to a file; supply it at launch"


def is_secret_name(name: str) -> bool:
    # Template options such as `think_start_token` hold a model's token, not a person's.
    is_text_token = re.search(r"(start|end|stop|sep|mask|image|special)[_-]token$", name, re.I)
    return bool(SECRET_NAME.search(name)) and not is_text_token


def public_url(url: str) -> str:
    """`url` without the parts that may hold credentials: the user, and the query."""
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", url, flags=re.DOTALL)


def redact(text: str) -> str:
    """Free text, such as a log line, made safe to print."""
    return SECRET_TEXT.sub("***", ASSIGNED_SECRET.sub(r"\1***", text))


def scrub(name: str, value: Value) -> Value:
    """`value` with a placeholder for each secret in it."""
    if isinstance(value, dict):
        return {key: scrub(f"{name}.{key}", item) for key, item in value.items()}
    if isinstance(value, list):
        return [scrub(name, item) for item in value]
    if value in (None, "", "None") or isinstance(value, bool) or MARKED.fullmatch(str(value)):
        return value
    is_token_id = not isinstance(value, str) and name.lower().endswith("token")
    is_path = name.upper().endswith("CREDENTIALS") and str(value).startswith("/")
    exposed = [found for found in SECRET_TEXT.findall(str(value)) if not MARKED.search(found)]
    if exposed or (is_secret_name(name) and not (is_path or is_token_id)):
        return placeholder(re.sub(r"\W", "_", name, flags=re.ASCII).upper())
    return value


def secret_decisions(launch: Launch) -> Iterator[Setting]:
    """The changes that take every secret out of `config`."""
    for name, text in launch.env.items():
        if (safe := scrub(name, text)) != text or (is_secret_name(name) and MARKED.fullmatch(text)):
            yield variable(name, safe, REASON, Origin.SECRET)
    for key, value in launch.flags.items():
        if key in FLAG_VARIABLES and value not in (True, "", "None"):
            first = show(value[0] if isinstance(value, list) else value)
            name = FLAG_VARIABLES[key]
            yield Setting(key, None, f"vLLM reads ${name} instead", Origin.SECRET)
            source = first if MARKED.fullmatch(first) else placeholder(name)
            yield variable(name, source, REASON, Origin.SECRET)
        elif isinstance(value, str | dict | list) and (safe := scrub(key, value)) != value:
            yield Setting(key, safe, REASON, Origin.SECRET)


def safe_assignment(name: str, text: str) -> str:
    """The value of a `--set`, `--env` or `--var`, with a `${NAME}` for each secret in it."""
    key = name.lstrip("-").replace("_", "-").lower()
    # vLLM takes abbreviations, so `api-k` is `api-key` too.
    variables = (v for flag, v in FLAG_VARIABLES.items() if len(key) > 3 and flag.startswith(key))
    is_json = text.lstrip().startswith("{")
    value = parse_nested(text) if is_json else mark(text)
    if (safe := scrub(next(variables, name), value)) != value:
        return unmark(show(safe))
    return redact(text) if is_json and isinstance(value, str) else text


def secret_placeholders(launch: Launch) -> set[str]:
    """The placeholders that stand where a secret goes."""
    names = set()
    for key, value in (*launch.flags.items(), *launch.env.items()):
        # With the marks removed, whatever stands in a secret's place counts as one.
        exposed = map_text(unmark, value)
        if scrub(key, exposed) != exposed:
            names.update(names_in(value))
    return names
