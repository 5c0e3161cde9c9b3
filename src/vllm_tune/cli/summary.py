"""What a conversion changed, and what the result is predicted to hold."""

from typing import TYPE_CHECKING

from vllm_tune.cli import console
from vllm_tune.commands.convert import Conversion
from vllm_tune.settings.launch import Origin, show
from vllm_tune.units import figure

if TYPE_CHECKING:
    from vllm_tune.engine.speed.performance import Performance


def print_notes(result: Conversion, prefix: str = "") -> None:
    for text in result.notes:
        console.note(prefix + text)
    for finding in result.findings:
        text = f"{prefix}{finding.message}. {finding.fix} [{finding.code}]"
        console.labelled(finding.severity, "yellow", text)
    for key, value, origin, reason in result.processes[0].changes:
        if (key, origin) == ("max-model-len", Origin.POLICY.label):
            text = f"{key} is {value:,}, {reason}. vLLM refuses longer requests."
            console.labelled("warning", "yellow", prefix + text)


def print_changes(result: Conversion) -> None:
    print(console.paint(console.plain(f"{result.title}, for vLLM {result.vllm_version}"), "bold"))
    first = result.processes[0]
    # Those that follow an unnamed server are its copies, on other cores and ports.
    rows = {
        (key, "removed" if value is None else _short(show(value)), reason): None
        for process in (result.processes if first.name else [first])
        for key, value, _, reason in process.changes
    }
    if rows:
        console.table(list(rows))
    if (found := first.predicted) and found.kv_cache_tokens:
        each = " a replica" if first.config.get("data-parallel-size", 1) != 1 else ""
        console.say(
            f"Predicted: {found.kv_cache_tokens:,} KV tokens{each}, "
            f"{found.max_concurrency:.2f} requests of {found.max_model_len:,} tokens."
        )
    if speed := first.performance:
        console.say(f"Predicted: {_speed(speed)}.")
        for caveat in speed.caveats:
            console.say(f"  {caveat}.")


def _speed(speed: "Performance") -> str:
    ttft, tpot, gap = (figure(each.p99) for each in (speed.ttft_ms, speed.tpot_ms, speed.itl_ms))
    if speed.output_tokens == 1:
        return f"{figure(speed.requests_per_s)} requests/s; at p99, {ttft} ms each"
    rate = figure(speed.output_tokens_per_s)
    return f"{rate} tokens/s; at p99, TTFT {ttft} ms, TPOT {tpot} ms, gap {gap} ms"


def print_summary(result: Conversion) -> None:
    print_changes(result)
    verb = "Wrote" if result.drift else "Unchanged:"
    if result.start:
        console.say(f"{verb} {', '.join(map(str, result.files))}")
        console.say(f"Next: {result.start}")
        return
    inside = (path.relative_to(result.folder).parts for path in result.files)
    names = dict.fromkeys(f"{name}/" if rest else name for name, *rest in inside)
    console.say(f"{verb} {', '.join(names)} in {result.folder}")
    console.say(f"Next: see {result.folder / 'README.md'} for what runs where.")


def _short(text: str, most: int = 24) -> str:
    text = console.plain(text).replace("\n", " ")
    return text if len(text) <= most else f"{text[: most - 3]}..."
