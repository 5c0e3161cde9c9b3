"""Carry out the search's steps on real servers."""

import contextlib
import errno
import shutil
import time
from pathlib import Path

from vllm_tune.engine.defaults import resolve
from vllm_tune.errors import TuneError
from vllm_tune.formats.config_yml import render_config
from vllm_tune.formats.scripts import render_env
from vllm_tune.measure.doctor.limits import Settings, binding_limit
from vllm_tune.measure.doctor.log import read_log
from vllm_tune.measure.doctor.metrics import observe
from vllm_tune.measure.doctor.scrape import Scrape, parse_scrape
from vllm_tune.measure.doctor.start_up import start_findings
from vllm_tune.measure.sweep.load import Load, Measurement, measure
from vllm_tune.measure.sweep.server import Server, TrialError, serving
from vllm_tune.measure.sweep.space import configured
from vllm_tune.measure.sweep.trial import Candidate, Step, Trial
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import errors
from vllm_tune.units import MIB

# These would move a trial's server off plain HTTP on loopback.
NOT_IN_TRIALS = ("host", "port", "uds", "root-path", "ssl-keyfile", "ssl-certfile")
SCRAPE_SECONDS = 3
LEAST_FREE_BYTES = MIB


class Runner:
    """Keeps the last server up, for steps that change only the load."""

    def __init__(
        self,
        evaluation: Evaluation,
        vllm: str,
        folder: Path,
        dataset: Path | None,
        patience_s: float,
        port: int | None = None,
    ) -> None:
        self.evaluation, self.scenario = evaluation, evaluation.scenario
        self.vllm, self.folder, self.dataset, self.patience_s = vllm, folder, dataset, patience_s
        self.port = port
        self.servers = contextlib.ExitStack()
        self.running: tuple[Candidate, Server] | None = None

    def close(self) -> None:
        self.running = None
        self.servers.close()

    def run(self, step: Step, number: int) -> Trial:
        began = loaded = time.monotonic()
        runs: list[Measurement] = []
        scrapes: list[Scrape] = []
        folder, failure = self.folder / f"trial-{number}", None
        try:
            if step.phase == "confirm" or not self.running or self.running[0] != step.candidate:
                try:
                    self._start(step.candidate, folder)
                finally:
                    loaded = time.monotonic()
            for repeat in range(step.repeats):
                runs.append(self._load(step, 10 * number + repeat, scrapes))
        except TrialError as error:
            failure = self._explain(
                error, self.running[1].log if self.running else folder / "server.log"
            )
            self.close()
        limit = self._limit(step.candidate, scrapes) if scrapes else None
        return Trial(step, tuple(runs), loaded - began, time.monotonic() - loaded, failure, limit)

    def _start(self, candidate: Candidate, folder: Path) -> None:
        self.close()
        given = self.evaluation.launch
        launch = configured(given, candidate, "on trial").without(NOT_IN_TRIALS)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.yml").write_text(
            render_config(launch, given, self.evaluation.scenario.release)
        )
        (folder / "env.sh").write_text(render_env(launch, given))
        self.running = (
            candidate,
            self.servers.enter_context(serving(self.vllm, folder, self.patience_s, self.port)),
        )

    def _load(self, step: Step, seed: int, scrapes: list[Scrape]) -> Measurement:
        assert self.running
        server, launch = self.running[1], self.evaluation.launch
        workload = self.scenario.workload
        if step.phase in ("concurrency", "context"):
            workload = workload._replace(concurrency=step.concurrency, target_qps=None)
        if step.input_tokens:
            workload = workload._replace(input_tokens=step.input_tokens, output_tokens=1)
        served = launch.flags.get("served-model-name") or [launch.text("model")]
        tokenizer = launch.text("tokenizer") or launch.text("model")
        dataset = None if step.input_tokens else self.dataset
        load = Load(
            served[0],
            tokenizer,
            workload,
            step.requests,
            seed,
            dataset,
            launch.switch("trust-remote-code"),
        )

        def watch() -> None:
            now = time.monotonic()
            if not scrapes or now - (scrapes[-1].time_s or 0) >= SCRAPE_SECONDS:
                with contextlib.suppress(TuneError):
                    scrapes.append(parse_scrape(server.get("/metrics") or "", "", now))

        return measure(self.vllm, server, load, step.give_up_s or self.patience_s, watch)

    def _explain(self, error: TrialError, log: Path) -> str:
        if shutil.disk_usage(self.folder).free < LEAST_FREE_BYTES:
            # The disk failed, not the candidate, so the trial must not be recorded.
            raise OSError(errno.ENOSPC, "No space left on device", str(self.folder))
        causes = errors(start_findings(read_log(str(log))[-1]))
        return f"{error.cause}: {causes[0].message}" if causes else error.cause

    def _limit(self, candidate: Candidate, scrapes: list[Scrape]) -> str:
        effective = resolve(configured(self.evaluation.launch, candidate), self.scenario)
        settings = Settings(effective.max_num_seqs, effective.max_num_batched_tokens)
        return binding_limit(observe(scrapes), settings, self.scenario.workload).value
