"""All the files of a plan, by their names within the output folder."""

import json

from vllm_tune.catalogue.recipe import Helper, JsonFile
from vllm_tune.deploy.plan import Plan, Process
from vllm_tune.formats.config_yml import comment, launch_flags, render_config
from vllm_tune.formats.scripts import (
    SHEBANG,
    SOURCED,
    json_file_setup,
    render_env,
    render_launcher,
    render_serve,
)
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.placeholders import fill, map_text, names_in, placeholder, unmark
from vllm_tune.settings.withholding import scrub

CONFIG, ENV, SERVE = "config.yml", "env.sh", "serve.sh"


def header(plan: Plan, command: str) -> str:
    recipe = f"Recipe: {plan.recipe.label} ({plan.digest}), for vLLM {plan.table.label}"
    return (
        comment(recipe) + comment("To regenerate, in the output folder:") + comment(f"  {command}")
    )


def render_files(
    plan: Plan,
    heading: str,
    with_launcher: bool = False,
    config_path: str = CONFIG,
    env_path: str = ENV,
) -> dict[str, str]:
    """The paths say where a single server's serve.sh finds its pair."""
    files = {}
    for process in plan.processes:
        folder = "" if plan.is_single else _folder(process.server.name)
        json_files, setup = _json_files(plan, process.server.name)
        launch = _without_generated_paths(plan, process)
        files[folder + CONFIG] = f"{heading}\n{render_config(launch, process.given, plan.table)}"
        files[folder + ENV] = f"{SOURCED}{heading}\n{render_env(launch, process.given)}"
        if not plan.is_single or with_launcher or launch_flags(launch):
            script = render_serve(launch, plan.table, setup, config_path, env_path)
            files[folder + SERVE] = f"{SHEBANG}{heading}\n{script}"
        files |= {folder + name: text for name, text in json_files.items()}
    for helper in helpers(plan):
        json_files, setup = _json_files(plan, helper.name)
        script = render_launcher(helper_words(plan, helper), setup)
        files[f"{helper.name}/{SERVE}"] = f"{SHEBANG}{heading}\n{script}"
        files |= {f"{helper.name}/{name}": text for name, text in json_files.items()}
    if not plan.is_single:
        files["README.md"] = _readme(plan)
    return files


def _folder(name: str) -> str:
    """The first of several independent servers has no name, and stays where a lone one would."""
    return f"{name}/" if name else ""


def helpers(plan: Plan) -> list[Helper]:
    return [*plan.recipe.stores, *filter(None, [plan.recipe.router])]


def helper_words(plan: Plan, helper: Helper) -> list[str]:
    words = [fill(word, plan.variables) for word in helper.argv]
    return [scrub(before, word) for before, word in zip(["", *words], words, strict=False)]


def _content(plan: Plan, file: JsonFile) -> object:
    return scrub("mooncake", map_text(lambda text: fill(text, plan.variables), file.content))


def _json_files(plan: Plan, process: str) -> tuple[dict[str, str], str]:
    """A process's JSON files, and the lines of its serve.sh that point it to them."""
    files, setup = {}, ""
    for file in plan.recipe.json_files:
        if process in file.processes:
            content = _content(plan, file)
            files[file.name] = text = json.dumps(map_text(unmark, content), indent=2) + "\n"
            setup += json_file_setup(file.name, file.variable, text, names_in(content))
    return files, setup


def _without_generated_paths(plan: Plan, process: Process) -> Launch:
    """serve.sh supplies the path of a JSON file that we write, so env.sh need not ask."""
    ours = {file.variable for file in plan.recipe.json_files}
    env = process.launch.env
    return process.launch.without(name for name in ours if env.get(name) == placeholder(name))


def needed_variables(plan: Plan, name: str) -> list[str]:
    """What must be in the environment when the process `name` starts."""
    names = [
        n
        for f in plan.recipe.json_files
        if name in f.processes
        for n in names_in(_content(plan, f))
    ]
    for process in plan.processes:
        if process.server.name == name:
            launch = process.launch
            defined = {key for key, value in launch.env.items() if key not in names_in(value)}
            wanted = names_in([dict(launch.flags), dict(launch.env)])
            names += [variable for variable in wanted if variable not in defined]
    names += [n for h in helpers(plan) if h.name == name for n in names_in(helper_words(plan, h))]
    return sorted(set(names) - {file.variable for file in plan.recipe.json_files})


def _code(text: str) -> str:
    """Inline code that the recipe's text cannot break out of."""
    return "`" + " ".join(text.replace("`", "'").split()) + "`"


def _readme(plan: Plan) -> str:
    recipe = plan.recipe
    steps = [
        *((helper.name, helper.machine) for helper in recipe.stores),
        *((process.server.name, process.server.machine) for process in plan.processes),
        *((helper.name, helper.machine) for helper in filter(None, [recipe.router])),
    ]
    rows = (
        f"| {order} | `{_folder(name)}{SERVE}` | {machine} "
        f"| {', '.join(needed_variables(plan, name))} |\n"
        for order, (name, machine) in enumerate(steps, 1)
    )
    installs = filter(None, [recipe.install, *(helper.install for helper in helpers(plan))])
    extras = "".join(f"- {_code(command)}\n" for command in installs)
    return (
        f"# {_code(recipe.label)}\n\n"
        f"For vLLM {plan.table.label}. Copy each folder to its machine, export the variables that\n"
        "it needs, and start the scripts in this order. Servers that span machines wait for each\n"
        "other, so start them all before expecting an answer.\n\n"
        "| Order | Script | Machine | Variables |\n|---|---|---|---|\n"
        + "".join(rows)
        + (f"\nBesides vLLM, the recipe installs:\n\n{extras}" if extras else "")
    )
