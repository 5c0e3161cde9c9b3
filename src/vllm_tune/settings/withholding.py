"""Decide which values may be written down. The others become variables to supply at launch.

A recipe is public, so only what looks like a secret is kept back from it. A user's own file
may hold anything, so from that only what we know to be harmless is written.
"""

import re
from collections.abc import Collection, Iterator, Mapping

from vllm_tune.settings.flags import every_flag, releases_reading
from vllm_tune.settings.launch import TRUTH, Launch, Origin, Setting, Value, show, variable
from vllm_tune.settings.placeholders import (
    DEFERRED,
    EXPRESSION,
    MARKED,
    UNKNOWN,
    map_text,
    mark,
    names_in,
    placeholder,
    texts_in,
    unmark,
)
from vllm_tune.settings.secrets import (
    QUALIFIED,
    is_innocent_name,
    is_secret_name,
    redact,
    secrets_in,
    snake_case,
)
from vllm_tune.settings.values import parse_nested

# vLLM reads these variables when the flags are absent.
FLAG_VARIABLES = {"api-key": "VLLM_API_KEY", "hf-token": "HF_TOKEN"}
SECRET = "a secret is never written to a file; supply it at launch"
UNVOUCHED = "it may be a secret, so it is not written; supply it at launch"
# The settings of vLLM and of the libraries under it.
DOCUMENTED = (
    r"(VLLM|NCCL|RCCL|HCCL|CCL|GLOO|UCX|NIXL|NVSHMEM|FI|CUDA|CUBLAS|CUDNN|CUTE|NVIDIA|HIP|HSA|ROCM"
    r"|ROCR|AITER|ZE|OMP|GOMP|KMP|MKL|DNNL|ONEDNN|TORCH\w*|PYTORCH|TRITON|FLASHINFER|XLA|TPU"
    r"|TOKENIZERS|TRANSFORMERS|SAFETENSORS|HF_HUB|LMCACHE|MALLOC|TCMALLOC|LC|LD)_\w+"
    r"|OTEL_(?!\w*ATTRIBUTES)\w+"
    r"|\w+_(VISIBLE_\w+|SOCKET_IFNAME)|HF_(HOME|ENDPOINT)|PYTHON[A-Z]+|MASTER_ADDR|RAY_ADDRESS"
    r"|PATH|LANG|TZ|AWS_(DEFAULT_)?REGION|(?i:(https?|no|all)_proxy)"
)
NUMBERS = r"[-+]?\d{1,12}([kKmMgGtT]i?[bB]?)?([.,:|-]\d{1,12})*|"
PATHS = r"[\w.+~:-]*/[\w.+~:/-]*"
# Options whose content vLLM hands to a plug-in unread.
FREE_FORM = r"(^|_)(additional|extra)_config(_|$)"
# A field of such an option that picks one of some choices.
CHOICE = r".*_(backends?|mode|type|method|policy|format|role|connector|device|level|dtype|name)"
# Commands that take a secret as an argument, or decode one.
HANDLES_SECRET = (
    r"\b(curl|wget)\b.*\s(-[a-zA-Z]*[uHd]\b|--(user|header|data|post|pass))"
    r"|\b(base64|openssl)\b.*<<<"
)
# A script's variable, as an expression that uses it takes it along.
CARRIED = r'(\w+)="(.*?)"; '
LONG_ENOUGH_TO_FOLLOW = 8


def is_documented(name: str) -> bool:
    return bool(re.fullmatch(DOCUMENTED, name))


def _looks_random(text: str) -> bool:
    """A name has few changes of case, and its digits mostly come last."""
    runs = re.findall(r"[A-Za-z0-9]{12,}", text)
    runs += re.findall(r"^[A-Za-z0-9+][A-Za-z0-9+/]{23,}=*$", re.sub(r"\d", "", text))  # base64
    return any(re.search(r"\d[A-Za-z].*\d|([a-z][A-Z].*){4}", run) for run in runs)


def _is_plain(text: str) -> bool:
    """As a library's settings are: no JSON, no user, no query, and no word like a password."""
    words = re.findall(r"[A-Za-z0-9]{8,}", text)
    is_mixed = any(re.search(r"\d[a-z]{2}", word) and not word.islower() for word in words)
    return not (is_mixed or _looks_random(text) or re.search(r"[{@?]", text))


def _literal(text: str) -> str:
    """What is written out in `text`, with the default of a `${NAME:-default}`."""
    if not DEFERRED.search(text):
        return text
    return DEFERRED.sub("", re.sub("\ufdd2\\$\\{\\w+:?[-+](.*?)\\}\ufdd1", r"\1", text))


def _holds_secret(command: str) -> bool:
    return bool(re.search(HANDLES_SECRET, command)) or not _is_plain(re.sub("[{@?]", " ", command))


def is_secret(name: str, value: Value) -> bool:
    """Whether its name or its shape gives this one value away."""
    if value in (None, "", "None") or isinstance(value, bool):
        return False
    if not isinstance(value, str):
        return is_secret_name(name) and not name.lower().endswith("token")
    if "{%" not in value and secrets_in(unmark(value)):
        return True
    if name.isupper() and re.search(QUALIFIED, f"{name}={value}"):
        return True
    if not is_secret_name(name):
        return False
    literal = re.sub(r"\$\{\w+\}", "", _literal(value)).removeprefix("Bearer ")
    is_file = re.fullmatch(r"/[\w./-]+\.\w{1,5}", literal) and not name.upper().endswith("TOKEN")
    commands = (*EXPRESSION.findall(value), *UNKNOWN.findall(value))
    is_spelt_out = any(re.search(r"\b(echo|printf)\b", c) or _holds_secret(c) for c in commands)
    is_switch = literal.lower() in TRUTH and not re.search("(?i)pass|api|token", name)
    return bool((literal and not (is_file or is_switch)) or is_spelt_out)


def is_harmless(name: str, text: str) -> bool:
    literal = re.sub(r"\$\{\w+\}", "", _literal(text))
    commands = [source for source in EXPRESSION.findall(text) if not source.startswith("${")]
    carried = [pair for source in commands for pair in re.findall(CARRIED, source)]
    if any(map(_holds_secret, commands)) or not all(is_harmless(*pair) for pair in carried):
        return False
    is_path = re.fullmatch(PATHS, literal) and "//" not in literal
    if not literal or (is_path and re.search(r"(?i)(file|path|dir|home|cache|credentials)$", name)):
        return True
    # Base64 has slashes too.
    is_path = is_path and (literal[0] in "/.~" or literal.count("/") == 1 or _is_plain(literal))
    is_vllms = name.startswith("VLLM_") and releases_reading(name)
    if is_vllms or "_VISIBLE_" in name:
        return True
    if not is_innocent_name(name) or _looks_random(literal) or "?" in literal:
        return False
    if is_path or re.fullmatch(NUMBERS, literal) or literal.lower() in TRUTH:
        return True
    # Of vLLM's that no release we know reads, only a choice is safe.
    is_known = not name.startswith("VLLM_") or re.fullmatch(CHOICE, name.lower())
    return bool(is_known) and is_documented(name) and _is_plain(literal)


def _leaves(name: str, value: Value) -> Iterator[tuple[str, Value]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(f"{name}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(name, item)
    else:
        yield name, value


def secrets_of(launch: Launch, private: Mapping[str, str]) -> set[str]:
    """The text of each value that its name, its shape or its use shows to be a secret."""
    named = (*launch.flags.items(), *launch.env.items(), *private.items())
    leaves = [leaf for key, value in named for leaf in _leaves(key, value) if is_secret(*leaf)]
    whole = {_literal(str(value)) for name, value in leaves if is_secret_name(name)}
    return whole.union(*(secrets_in(unmark(str(value))) for _, value in leaves)) - {""}


class _Judge:
    def __init__(self, launch: Launch, private: Mapping[str, str], is_trusted: bool) -> None:
        self.launch, self.is_trusted = launch, is_trusted
        self.secrets = secrets_of(launch, private)

    def reason(self, setting: Setting, name: str, value: Value) -> str:
        """Why this value of the setting may not be written; empty if it may."""
        text = str(value)
        is_copy = setting.is_variable and _literal(text) in self.secrets and not is_documented(name)
        is_inside = any(s in text for s in self.secrets if len(s) >= LONG_ENOUGH_TO_FOLLOW)
        if is_secret(name, value) or is_copy or is_inside:
            return SECRET
        if self.is_trusted or setting.origin is not Origin.OWN or not isinstance(value, str):
            return ""
        return "" if self._is_vouched(setting, name, value) else UNVOUCHED

    def _is_vouched(self, setting: Setting, name: str, text: str) -> bool:
        if setting.is_variable:
            flags = (s for s in self.launch.settings if not s.is_variable and s.value == text)
            return is_harmless(name, text) or any(not self.reason(s, s.key, text) for s in flags)
        if setting.key in every_flag() and not re.search(FREE_FORM, snake_case(name)):
            is_passed_on = setting.key.endswith("-kwargs") and not _is_plain(text)
            return not (is_passed_on or re.search(r"://\S*\?", text))
        is_choice = re.fullmatch(CHOICE, snake_case(name)) and re.fullmatch(r"[\w.-]+", text)
        return bool(is_choice and not _looks_random(text)) or is_harmless(name.split(".")[-1], text)

    def decide(self, setting: Setting) -> Iterator[Setting]:
        reasons = {self.reason(setting, *leaf) for leaf in _leaves(setting.key, setting.value)}
        is_needed = setting.is_variable and is_secret_name(setting.key)
        if reasons - {""} or (is_needed and MARKED.fullmatch(setting.value)):
            safe = self._safe(setting, setting.key, setting.value)
            reason = UNVOUCHED if reasons - {""} == {UNVOUCHED} else SECRET
            yield setting._replace(value=safe, reason=reason, origin=Origin.SECRET)

    def _safe(self, setting: Setting, name: str, value: Value, number: int = 1) -> Value:
        if isinstance(value, dict):
            return {key: self._safe(setting, f"{name}.{key}", item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._safe(setting, name, item, n) for n, item in enumerate(value, 1)]
        if not self.reason(setting, name, value):
            return value
        return placeholder(name) if setting.is_variable else _variable_for(name, number)


def _variable_for(name: str, number: int = 1) -> str:
    stem = re.sub(r"\W", "_", name, flags=re.ASCII).upper()
    return placeholder(stem if number == 1 else f"{stem}_{number}")


def secret_decisions(
    launch: Launch, private: Mapping[str, str] = {}, is_trusted: bool = False
) -> Iterator[Setting]:
    """The changes that take every secret out. `private` has the script's other variables."""
    judge = _Judge(launch, private, is_trusted)
    settings = [setting for setting in launch.settings if setting.value is not None]
    for setting in sorted(settings, key=lambda setting: not setting.is_variable):
        if setting.key in FLAG_VARIABLES and setting.value not in (True, "", "None", [""]):
            yield from _moved_to_variables(setting)
        else:
            yield from judge.decide(setting)


def _moved_to_variables(setting: Setting) -> Iterator[Setting]:
    """The variable holds one key. Several stay on the command line, each from a variable."""
    stem, keys = FLAG_VARIABLES[setting.key], list(map(str, texts_in(setting.value)))
    names = [stem, *(f"{stem}_{number}" for number in range(2, len(keys) + 1))]
    for name, key in zip(names, keys, strict=False):
        is_looked_up = not (is_secret(name, key) or UNKNOWN.search(key)) and DEFERRED.search(key)
        yield variable(name, key if is_looked_up else placeholder(name), SECRET, Origin.SECRET)
    if len(keys) > 1:
        yield Setting(setting.key, [*map(placeholder, names)], SECRET, Origin.SECRET)
    else:
        yield Setting(setting.key, None, f"vLLM reads ${stem} instead", Origin.SECRET)


def withheld_values(launch: Launch, private: Mapping[str, str] = {}) -> Collection[str]:
    """What `redact` must mask in any text of the file that this launch came from."""
    judge = _Judge(launch, private, is_trusted=False)
    leaves = ((s, leaf) for s in launch.settings for leaf in _leaves(s.key, s.value))
    values = [str(leaf[1]) for setting, leaf in leaves if judge.reason(setting, *leaf)]
    commands = [
        c for value in values for kind in (EXPRESSION, UNKNOWN) for c in kind.findall(value)
    ]
    carried = (value for source in commands for _, value in re.findall(CARRIED, source))
    odd = (word for text in private.values() for word in text.split() if not _is_plain(word))
    return judge.secrets.union(
        commands, carried, filter(str.isalnum, odd), *(_literal(v).splitlines() for v in values)
    )


def scrub(name: str, value: Value) -> Value:
    """`value` with a placeholder for each part that looks like a secret."""
    if isinstance(value, dict):
        return {key: scrub(f"{name}.{key}", item) for key, item in value.items()}
    if isinstance(value, list):
        return [scrub(name, item) for item in value]
    return _variable_for(name) if is_secret(name, value) else value


def safe_assignment(name: str, text: str) -> str:
    """The value of a `--set`, `--env` or `--var`, with a `${NAME}` for each secret in it."""
    key = name.lstrip("-").replace("_", "-").lower()
    # vLLM takes abbreviations, so `api-k` is `api-key` too.
    variables = (v for flag, v in FLAG_VARIABLES.items() if len(key) > 3 and flag.startswith(key))
    is_json = text.lstrip().startswith(("{", "["))
    value = parse_nested(text) if is_json else mark(text)
    if (safe := scrub(next(variables, name), value)) != value:
        return unmark(show(safe))
    return redact(text) if is_json and isinstance(value, str) else text


def secret_placeholders(launch: Launch) -> set[str]:
    """The placeholders that stand where a secret goes."""
    named = (*launch.flags.items(), *launch.env.items())
    return {
        name
        for key, value in named
        for path, leaf in _leaves(key, value)
        for name in names_in(leaf)
        if is_secret(path, map_text(lambda text: DEFERRED.sub("some-text", text), leaf))
    }
