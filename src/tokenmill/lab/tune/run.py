"""Prepares a tuning, runs it, and writes what it found however it ends."""

import signal

from tokenmill.errors import SettingsError
from tokenmill.files import content_digest, write_whole
from tokenmill.lab.bench.driver import StageProgress
from tokenmill.lab.evals.suite import load_suite
from tokenmill.lab.runs.judge import Judge
from tokenmill.lab.runs.run import load_run
from tokenmill.lab.traffic.schedule import settle
from tokenmill.lab.traffic.source import open_source
from tokenmill.lab.tune.engines import CommandEngine, TokenmillEngine, Tunable
from tokenmill.lab.tune.outcome import Step, TuningOutcome
from tokenmill.lab.tune.report import cells, markdown
from tokenmill.lab.tune.state import CONFIG, REPORT, check_folder, open_state
from tokenmill.lab.tune.trials import OutOfTimeError, Trials
from tokenmill.lab.tune.tuner import Tuner
from tokenmill.lab.workload.schema import Workload
from tokenmill.settings.lab import TuneSettings
from tokenmill.sizing.host import describe_machine


def run_tune(model: str | None, settings: TuneSettings, workload: Workload, progress: StageProgress) -> TuningOutcome:
    if not Judge(workload).has_latency_targets:
        raise SettingsError("tune raises goodput, which needs a latency target. Give one: --set targets.ttft.p95=1s.")
    engine: Tunable = (CommandEngine if settings.command else TokenmillEngine)(model, settings, workload)
    # A fault in the trace or the suite is better found before an engine has started.
    with open_source(workload) as source:
        settle(workload.load, source)
        trace = source.identity
    suite = load_suite(workload.quality.suite)
    folder = settings.output
    if settings.config and settings.config.resolve() == (folder / CONFIG).resolve():
        raise SettingsError(f"--config {settings.config} is where the result would go. Give another --output.")
    check_folder(folder)
    question = {
        "engine or config": engine.identity,
        "set of knobs": [(knob.name, knob.values) for knob in engine.knobs],
        "workload": workload.model_dump(mode="json", exclude_defaults=True),
        "suite": suite.identity,
        "grader": content_digest(suite.grader_files),
        "trace": trace,
        "model revision or chat template": engine.files(),
        "number of repeats": settings.repeats,
        "machine": describe_machine(),
    }

    def say(step: Step) -> None:
        _, change, _, goodput, result = cells(step)
        progress.say(f"{change if step.knob else 'As given'}; goodput {goodput}; {result}")

    with open_state(folder, question) as state:
        tuner = Tuner(engine, workload, Trials(engine, workload, settings, state, progress), folder, say)
        outcome = tuner.outcome
        done_before = len(state.trials)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
        try:
            tuner.run()
        except OutOfTimeError:
            outcome.ended = "out of time"
        except KeyboardInterrupt:
            outcome.ended = "interrupted"
        if state.trials and state.trials[0].records:
            first_run = load_run(folder / state.trials[0].records[0])
            outcome.simulated = first_run.simulated
            outcome.random_weights = first_run.random_weights
        outcome.changes = {name: value for name, value in tuner.config.items() if value != engine.start[name]}
        outcome.config = str(folder / CONFIG)
        outcome.report = str(folder / REPORT)
        if outcome.ended == "out of time" and len(state.trials) == done_before:
            outcome.notes.append("This --budget is too short for one more trial. Raise it.")
        with state.replacing(CONFIG) as edited:
            outcome.command = engine.write(tuner.config, folder / CONFIG)
            if outcome.changes and not outcome.confirmation:
                with (folder / CONFIG).open("a") as file:
                    file.write("# Tuning stopped before it had confirmed these changes together.\n")
        if edited:
            outcome.notes.append(f"The config had been edited, so that copy is now {edited}.")
        with state.replacing(REPORT) as edited:
            if edited:
                outcome.notes.append(f"The earlier report may have been edited, so it is now {edited}.")
            # A --command may hold a key.
            write_whole(folder / REPORT, markdown(outcome, workload.name).encode(), mode=0o600)
    return outcome
