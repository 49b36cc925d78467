"""Runs a sweep's trials under Ray Tune, with ASHA stopping the poor ones."""

import functools
import logging
import math
import os
import queue
import tempfile
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import ray
from ray import tune
from ray.tune.logger import JsonLoggerCallback
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from tcm_ray.cluster import capacity, context, launch
from tcm_ray.config.sections import StageConfig
from tcm_ray.data import manifest
from tcm_ray.errors import DivergedError, StoppedError, TcmError
from tcm_ray.evaluation import records
from tcm_ray.io import storage
from tcm_ray.io.console import say
from tcm_ray.training import run_folder
from tcm_ray.training.events import Event, Events, Logged
from tcm_ray.tuning.history import STAGE, Trial, TrialHistory
from tcm_ray.tuning.space import Space, applied

_REDUCTION = 3  # a third of the trials pass each rung
_TUNE_SWITCHES = (
    "TUNE_DISABLE_SIGINT_HANDLER",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING",
)


class _TrainJob(tune.Trainable):
    """One trial: the Ray Train job of `tcm stage2`. Its workers wait at each score until Tune asks for the next."""

    def setup(self, config: dict[str, Any]) -> None:
        self._news: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._go_on = threading.Semaphore(0)
        self._stop = threading.Event()
        self._scored = False
        self._best = math.inf
        self._job = threading.Thread(target=self._train, kwargs=config["job"](), daemon=True)

    def _train(
        self,
        config: StageConfig,
        request: capacity.Request,
        metric: str,
        wandb_group: str,
        preset: str,
        install: Callable[[], None],
    ) -> None:
        from tcm_ray.cluster import distributed_job

        def emit(event: Event) -> None:
            record(event)
            if isinstance(event, Logged) and metric in event.row and not self._stop.is_set():
                self._news.put({"step": event.row["step"], "score": event.row[metric]})
                self._go_on.acquire()

        try:
            install()
            run_folder.write_record(config, preset)
            with launch.recording(wandb_group) as record:
                function = functools.partial(launch.train_function, [config], None)
                paths = [
                    storage.join(config.folder, run_folder.SETTINGS),
                    storage.join(config.data or "", manifest.NAME),
                ]
                events = Events(emit, self._stop.is_set)
                distributed_job.run(function, request, events, paths, config.max_failures, await_verdicts=True)
            self._news.put({"done": True, "state": "finished"})
        except DivergedError:
            self._news.put({"done": True, "state": "diverged"})
        except Exception as error:  # it would otherwise end this thread and leave Tune waiting
            self._news.put({"done": True, "error": str(error) or repr(error)})

    def step(self) -> dict[str, Any]:
        if self._job.ident is None:
            self._job.start()
        elif self._scored:
            self._go_on.release()
        try:
            news = self._news.get(timeout=2)
        except queue.Empty:  # Tune can end a trial only between steps
            news = {}
        self._scored = "score" in news
        self._best = min(self._best, news.get("score", math.inf))
        return news | {"best_score": self._best}

    def cleanup(self) -> None:
        """The job ends by itself, so Ray Train gives back its workers; a killed one would keep them."""
        self._stop.set()
        self._go_on.release()
        if self._job.is_alive():
            self._job.join()


class _TrialSearcher(Searcher):
    """Offers the trials that were cut off, and then new ones."""

    def __init__(self, history: TrialHistory, space: Space, describe_job: Callable[[Trial], dict[str, Any]]) -> None:
        super().__init__("score", "min")
        self._history = history
        self._space = space
        self._describe_job = describe_job
        self._cut_off = [trial for trial in history.record.trials if trial.state == "running"]
        self.remaining = len(self._cut_off) + max(space.size - len(history.record.trials), 0)

    def suggest(self, trial_id: str) -> dict[str, Any]:
        trials = self._history.record.trials
        if self._cut_off:
            trial = self._cut_off.pop(0)
        else:
            results = [(trial.point, trial.best) for trial in trials if trial.state != "running"]
            trial = Trial(number=len(trials), point=self._space.propose(len(trials), results))
            self._history.add(trial)
        # In a partial, which Tune does not look into.
        return {**trial.point, "number": trial.number, "job": functools.partial(dict, self._describe_job(trial))}

    def set_search_properties(self, *given: Any, **named: Any) -> bool:
        return True  # Tune's metric is for its results only

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        """The history is the record."""


class _TrialScheduler(ASHAScheduler):
    """ASHA, keyed by our trial numbers so that the history can restore its rungs, and writing to the history."""

    def __init__(self, history: TrialHistory, base: StageConfig, grace_steps: int | None) -> None:
        super().__init__("step", "score", "min", base.max_steps, grace_steps or 1, _REDUCTION, stop_last_trials=False)
        self._history = history
        self._last_step = base.max_steps
        self._stops_early = grace_steps is not None
        self.error: str | None = None
        for trial in history.record.trials:
            for step, score in trial.scores.items():
                self._verdict(trial.number, step, score)

    def set_search_properties(self, *given: Any, **named: Any) -> bool:
        return True  # the rungs compare each step's score, and not the best so far

    def _verdict(self, number: int, step: int, score: float) -> str:
        key: Any = SimpleNamespace(trial_id=number)
        super().on_trial_add(None, key)  # type: ignore[arg-type]
        verdict = super().on_trial_result(None, key, {"step": step, "score": score})  # type: ignore[arg-type]
        # Trial 0 runs to the end, since it is what the winner is compared with.
        return verdict if self._stops_early and number and step < self._last_step else self.CONTINUE

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if "score" not in result or result.get("done"):
            return self.CONTINUE
        ours = self._history.record.trials[trial.config["number"]]
        step = result["step"]
        verdict = self._verdict(ours.number, step, result["score"])
        ours = ours.changed(steps=step, scores=ours.scores | {step: result["score"]})
        self._settle(ours.changed(state="stopped") if verdict == self.STOP else ours)
        return verdict

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        ours = self._history.record.trials[trial.config["number"]]
        if "error" in result:
            self.error = f"trial {ours.number}: {result['error']}"
        elif "state" in result:
            rows = records.read_rows(storage.join(self._history.trial_run(ours.number), STAGE))
            metric = self._history.record.metric
            scores = {row["step"]: row[metric] for row in rows if metric and metric in row}
            self._settle(ours.changed(state=result["state"], steps=rows[-1]["step"] if rows else 0, scores=scores))

    def _settle(self, trial: Trial) -> None:
        self._history.add(trial)
        if trial.state != "running":
            score = f", {self._history.record.metric} {trial.best:.4g}" if trial.best < math.inf else ""
            say(f"{trial}: {trial.state} at step {trial.steps:,}{score}")


class _Until(tune.Stopper):
    def __init__(self, condition: Callable[[], bool]) -> None:
        self._condition = condition

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._condition()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Until, (bool,)  # Tune pickles its settings, and a signal's event cannot be


def run_trials(
    history: TrialHistory,
    space: Space,
    base: StageConfig,
    grace_steps: int | None,
    preset: str,
    stop_requested: Callable[[], bool],
) -> tune.ResultGrid | None:
    """Runs the trials that the history lacks. Returns Tune's results for those, if there were any."""
    request = capacity.request(capacity.node_groups(), base.workers, base.min_workers, jobs=max(space.size, 2))

    def describe_job(trial: Trial) -> dict[str, Any]:
        config = applied(base, trial.point, run=history.trial_run(trial.number))
        wandb_group = "/".join(history.folder.split("/")[-2:])
        return {
            "config": config,
            "request": request,
            "metric": history.record.metric,
            "wandb_group": wandb_group,
            "preset": preset,
            "install": context.capture(),
        }

    searcher = _TrialSearcher(history, space, describe_job)
    scheduler = _TrialScheduler(history, base, grace_steps)
    if not searcher.remaining:
        return None
    say(
        f"sweep: {searcher.remaining} trials to run, {request.jobs_at_once} at a time on {request.workers} workers each"
    )
    os.environ.update(dict.fromkeys(_TUNE_SWITCHES, "1"), RAY_AIR_NEW_OUTPUT="0")
    logging.getLogger("ray.tune").setLevel(logging.ERROR)
    # A trial's driver takes no CPU, so workers can always be placed. It stays on this node, which is not scaled away.
    here = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
    on_this_node = max(name for name in here["Resources"] if name.startswith("node:"))
    with tempfile.TemporaryDirectory(prefix="tcm-tune-", ignore_cleanup_errors=True) as bookkeeping:
        results = tune.Tuner(
            tune.with_resources(_TrainJob, tune.PlacementGroupFactory([{on_this_node: 0.001}])),
            tune_config=tune.TuneConfig(
                metric="best_score",
                mode="min",
                search_alg=searcher,
                scheduler=scheduler,
                num_samples=searcher.remaining,
                max_concurrent_trials=request.jobs_at_once,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=bookkeeping,
                verbose=0,
                callbacks=[JsonLoggerCallback()],  # the ResultGrid's tables are read from its files
                stop=_Until(lambda: stop_requested() or scheduler.error is not None),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                failure_config=tune.FailureConfig(max_failures=2),
            ),
        ).fit()
    if stop_requested():
        raise StoppedError("sweep: stopped; the same command resumes")
    if scheduler.error or results.errors:
        raise TcmError(scheduler.error or f"a trial failed: {str(results.errors[0]).strip().splitlines()[-1]}")
    return results
