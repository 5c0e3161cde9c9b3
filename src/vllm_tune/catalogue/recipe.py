"""A recipe: the processes to run, whatever source described them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm_tune.errors import TuneError

if TYPE_CHECKING:
    from vllm_tune.formats.launches.survey import Survey


class Server(NamedTuple):
    """One `vllm serve`. A recipe gives its words and variables, and a user's file its survey."""

    name: str = ""
    argv: tuple[str, ...] = ()
    env: Mapping[str, str] = {}
    # Servers that form one replica share a group; the first of them leads it.
    group: str = ""
    machine: str = "this machine"
    # prefill or decode, where a router gives it only that part of each request.
    role: str = ""
    survey: "Survey | None" = None
    # Whether it is edited where it is, so that its secrets and expressions need not move.
    stays_in_place: bool = False


class Helper(NamedTuple):
    """A process that is not vLLM: a router, or Mooncake's master or store."""

    name: str
    argv: tuple[str, ...]
    machine: str
    install: str = ""


class JsonFile(NamedTuple):
    """A config file that `processes` find through the variable `variable`."""

    name: str
    variable: str
    content: Mapping[str, Any]
    processes: tuple[str, ...]


class Recipe(NamedTuple):
    label: str
    servers: tuple[Server, ...]
    # Started before the servers, and after them.
    stores: tuple[Helper, ...] = ()
    router: Helper | None = None
    json_files: tuple[JsonFile, ...] = ()
    hardware: str = ""
    image: str = ""
    install: str = ""
    min_versions: tuple[str, ...] = ()
    # The catalogue's other checkpoints of this model: id and precision.
    variants: Mapping[str, str] = {}
    # The catalogue's figure for this checkpoint: its weights and about a fifth more.
    min_memory_gb: float = 0
    # A bundled recipe carries its model's config.json and checkpoint size.
    model_config: Mapping[str, Any] | None = None
    checkpoint_bytes: int | None = None
    # The model, hardware and strategy that discovery settled on.
    choices: Mapping[str, str] = {}
    is_remote: bool = False
    notes: tuple[str, ...] = ()


class Document:
    """A recipe's JSON, whose getters name the file and key when a type is wrong."""

    def __init__(self, values: Mapping[str, Any], name: str) -> None:
        self.values = values
        self.name = name

    def __bool__(self) -> bool:
        return bool(self.values)

    def wrong(self, key: object, expected: str) -> TuneError:
        return TuneError(f"{self.name}: `{key}` must be {expected}", "Correct the recipe.")

    def _typed(self, key: str, kind: Any, expected: str) -> Any:
        value = self.values.get(key)
        if value is not None and not isinstance(value, kind):
            raise self.wrong(key, expected)
        return value

    def text(self, key: str) -> str:
        return str(self._typed(key, str | float, "text") or "")

    def number(self, key: str, most: int = 1024) -> int:
        number = self._typed(key, int, "a whole number") or 0
        if not 0 <= number <= most:
            raise self.wrong(key, f"between 0 and {most}")
        return int(number)

    def items(self, key: str) -> list[Any]:
        return list(self._typed(key, list, "a list") or ())

    def section(self, key: str) -> "Document":
        return Document(self._typed(key, dict, "a mapping") or {}, self.name)

    def words(self, key: str) -> list[str]:
        return [self.scalar(key, item) for item in self.items(key)]

    def scalar(self, key: object, value: object) -> str:
        if not isinstance(value, str | int | float):
            raise self.wrong(key, "made of text or numbers")
        return str(value).lower() if isinstance(value, bool) else str(value)
