"""The nearest changes that make a launch work. Each has been evaluated."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vllm_tune.engine.speed.performance import Limit
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Finding
from vllm_tune.search.knobs import KNOBS, applied
from vllm_tune.search.layouts import device_count, layouts
from vllm_tune.search.settle import MENDS, POLICIES, Policy
from vllm_tune.settings.launch import Change, Origin, Setting

# More GPUs than this are another kind of deployment, which `size` plans.
MOST_GPUS = 16


class Fix(NamedTuple):
    # Added to the command, these make it succeed.
    options: str
    outcome: str
    changes_quality: bool = False

    def __str__(self) -> str:
        caution = "; check output quality" if self.changes_quality else ""
        return f"{self.options} ({self.outcome}{caution})"


def fixes(evaluation: Evaluation) -> tuple[Fix, ...]:
    if not evaluation.errors:
        return ()
    advice = (finding.change for finding in evaluation.errors if finding.change)
    mended = Change(tuple(setting for change in advice for setting in change.settings))
    found = [_mend(evaluation, mended, MENDS) or _mend(evaluation, mended, POLICIES)]
    if (estimate := evaluation.estimate) and estimate.failure:
        frees_memory = (knob for knob in KNOBS if knob.lifts is Limit.CACHE)
        changes = (change for knob in frees_memory for change in knob.changes(evaluation))
        # A shorter context is a fix of its own, where that alone is enough.
        found += (_mend(evaluation, change, () if found[0] else MENDS) for change in changes)
    if evaluation.estimate or evaluation.scenario.can_size_model:
        found.append(next(_other_layouts(evaluation, is_needed=not any(found)), None))
    return tuple(dict.fromkeys(filter(None, found)))


def _mend(
    evaluation: Evaluation, change: Change, policies: tuple[Policy, ...], hardware: str = ""
) -> Fix | None:
    """The change, with what the policies add to it, if the result works."""
    settings: dict[str, Setting] = {}
    trial = evaluation
    for policy in (lambda _: change.applied_to(evaluation.launch).settings, *policies):
        proposed = Change(tuple(policy(trial))).applied_to(trial.launch)
        settings |= {setting.key: setting for setting in proposed.settings}
        trial = applied(trial, proposed.made_by(Origin.USER)) if proposed.settings else trial
    if trial.errors or not (settings or hardware):
        return None
    outcome = "no other finding" if trial.fits else "memory unverified"
    if found := trial.estimate:
        outcome = f"{found.kv_cache_tokens:,} KV tokens, {found.max_concurrency:.2f}x"
    options = Change(tuple(settings.values())).options()
    return Fix(f"{hardware} {options}".strip(), outcome, change.is_lossy)


def _other_layouts(evaluation: Evaluation, is_needed: bool) -> Iterator[Fix]:
    """Those that work, on the fewest devices first."""
    scenario, asked = evaluation.scenario, evaluation.effective.layout
    has_memory_problem = not evaluation.estimate or evaluation.estimate.failure
    if not (is_needed or has_memory_problem) or not scenario.has_target:
        return
    present = device_count(evaluation)
    can_grow = scenario.on_gpus and scenario.gpus[0].id and not scenario.gpus[0].is_mig
    unpinned = replace(evaluation, launch=evaluation.launch.unpinned())
    options = [
        (layout, change)
        for layout, change in layouts(unpinned, max(present, MOST_GPUS) if can_grow else present)
        if layout.dp <= asked.dp and (is_needed or layout.replica_ranks > asked.replica_ranks)
    ]
    for layout, change in sorted(
        options, key=lambda o: (max(o[0].ranks, present), o[0].pp, abs(o[0].ranks - asked.ranks))
    ):
        larger, hardware = evaluation, ""
        if layout.ranks > present:
            gpus = scenario.gpus[:1] * layout.ranks
            larger = replace(evaluation, scenario=replace(scenario, gpus=gpus))
            hardware = f"--gpu {gpus[0].id}:{layout.ranks}"
        if fix := _mend(larger, change, POLICIES if scenario.cpu_host else MENDS, hardware):
            yield fix


def advised(evaluation: Evaluation, found: tuple[Fix, ...] | None = None) -> tuple[Finding, ...]:
    """The findings, with fixes that were seen to work in place of general advice."""
    found = fixes(evaluation) if found is None else found
    findings = [_checked(finding, evaluation) for finding in evaluation.findings]
    if found:
        first = evaluation.findings.index(evaluation.errors[0])
        findings[first] = findings[first]._replace(fix=f"Try {'; or '.join(map(str, found))}.")
    return tuple(findings)


def _checked(finding: Finding, evaluation: Evaluation) -> Finding:
    """A rule's own change stays only if it ends the finding and brings no new error."""
    if not finding.change:
        return finding
    after = applied(evaluation, finding.change.made_by(Origin.USER))
    known = {error.code for error in evaluation.errors}
    is_gone = finding.code not in {other.code for other in after.start_findings}
    if is_gone and {error.code for error in after.errors} <= known:
        return finding._replace(fix=f"{finding.fix} Use {finding.change.options()}".strip())
    return finding._replace(change=None)
