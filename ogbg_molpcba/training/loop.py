"""The training loop: step, log, evaluate, save."""

import contextlib
import logging
import math
from typing import Any

import jax
import numpy as np

from ogbg_molpcba import metrics, self_check
from ogbg_molpcba.batching.graphs import Batch
from ogbg_molpcba.data.molecules import Dataset
from ogbg_molpcba.errors import UserError
from ogbg_molpcba.evaluation import Evaluator
from ogbg_molpcba.executor import Executor
from ogbg_molpcba.storage.checkpoints import Selection
from ogbg_molpcba.storage.logs import MetricLog, Record
from ogbg_molpcba.storage.run import Run
from ogbg_molpcba.training.feed import Feed
from ogbg_molpcba.training.initial import initial_params, seed_keys
from ogbg_molpcba.training.monitor import Monitor, StopRequest
from ogbg_molpcba.training.optimizer import make_optimizer, num_steps
from ogbg_molpcba.training.step import Totals, TrainState, make_train_step

_PROFILED_STEPS = range(3, 8)  # counted from where this process starts
_log = logging.getLogger(__name__)


class Trainer:
    """Takes a run from its latest checkpoint, or from nothing, to its last step."""

    def __init__(self, run: Run, dataset: Dataset, metric: str) -> None:
        self.run, self.config, self.dataset, self.metric = run, run.config, dataset, metric
        self.executor = Executor(run.config)
        self.evaluator = Evaluator(self.executor, dataset, run.tasks)
        self.checkpoints = run.checkpoints()
        self.last_step = num_steps(run.config, len(dataset.splits['train']))
        self._labels = run.tasks.standardise(dataset.labels)
        self._feed = Feed(self.executor, dataset, self._labels)
        self._optimizer = make_optimizer(run.config, self.last_step)
        self._train_step = make_train_step(self.executor, self._optimizer, run.tasks.regression)
        self._compiled: dict[Any, Any] = {}
        self._restore()

    def train(self) -> None:
        if self.step == self.last_step or self._has_lost_patience:
            return
        first = self._feed.shuffle.at(self.step + 1)
        self_check.check(
            self.executor,
            self.state.params,
            self.dataset.molecules.take(first),
            self._labels[first],
            self.run.tasks.regression,
        )
        self.checkpoints.rewind(self.step)
        stop = StopRequest()
        with contextlib.ExitStack() as stack:
            self._metric_log = None
            if jax.process_index() == 0:
                (self.run.folder / 'results.json').unlink(missing_ok=True)  # of a shorter run
                self._metric_log = MetricLog(self.run.folder, self.step)
                stack.callback(self._metric_log.close)
            self._monitor = Monitor(self.step, self.last_step, self.config.batch_size)
            stack.enter_context(self._monitor.shown())
            stack.enter_context(stop.listening())
            self._loop(stop, profiling=stack.enter_context(contextlib.ExitStack()))

    def _loop(self, stop: StopRequest, profiling: contextlib.ExitStack) -> None:
        key = self.executor.replicate(np.asarray(seed_keys(self.config.seed).dropout))
        steps = range(self.step + 1, self.last_step + 1)
        for count, batch in enumerate(self._feed.batches(steps), 1):
            if self.config.profile and count == min(_PROFILED_STEPS.start, len(steps)):
                profiling.enter_context(jax.profiler.trace(self.run.folder))
            self._take_step(batch, key)
            if self.config.profile and count + 1 == _PROFILED_STEPS.stop:
                jax.block_until_ready(self.state)
                with self._monitor.paused():
                    profiling.close()

            evaluates = self._is_due(self.config.eval_every_steps)
            logs = evaluates or self._is_due(self.config.log_every_steps)
            if logs:
                self._log_and_evaluate(evaluates)
            signal = stop.received(logs)
            must_save = signal or self.best.step == self.step or self._has_lost_patience
            if must_save or self._is_due(self.config.checkpoint_every_steps):
                self._stop_if_diverged()
                self._save()
            if signal and self.step < self.last_step:
                _log.warning('Stopped and saved at step %d. The same command resumes.', self.step)
                raise SystemExit(128 + signal)
            if self._has_lost_patience:
                _log.info('Stopping early: no gain in %d evaluations.', self.config.patience)
                return

    def _restore(self) -> None:
        def fresh() -> TrainState:
            params = initial_params(self.config, self.dataset, resuming=checkpoint is not None)
            return TrainState(params, jax.jit(self._optimizer.init)(params))

        checkpoint = self.checkpoints.latest()
        if checkpoint is None:
            state, self.step, self.best = fresh(), 0, Selection()
        elif checkpoint.step > self.last_step:
            raise UserError(
                f'The run in {self.run.folder} is already at step {checkpoint.step}, past the '
                f'{self.last_step} steps asked for.'
            )
        else:
            state = checkpoint.fill(jax.eval_shape(fresh))
            self.step, self.best = checkpoint.step, checkpoint.best
            _log.info('Resuming from step %d.', self.step)
        self.state: TrainState = self.executor.replicate(state)
        self._saved_step = self.step

    def _take_step(self, batch: Batch, key: jax.Array) -> None:
        shape = batch.graphs.nodes.shape, batch.graphs.edges.shape
        if shape not in self._compiled:
            jax.block_until_ready(self.state)
            with self._monitor.paused():
                self._compiled[shape] = self._train_step.lower(self.state, batch, key).compile()
        self.step += 1
        with jax.profiler.StepTraceAnnotation('train', step_num=self.step):
            self.state, loss = self._compiled[shape](self.state, batch, key)
        # An accelerator is never waited for here. On a CPU, running ahead would only delay Ctrl-C.
        known_loss = float(loss) if self.executor.platform == 'cpu' else None
        if known_loss is not None and math.isnan(known_loss):
            self._stop_if_diverged()
        self._monitor.advance(self.step, known_loss)

    def _log_and_evaluate(self, evaluates: bool) -> None:
        self._stop_if_diverged()
        totals = jax.device_get(self.state.totals)
        self.state = self.state._replace(totals=self.executor.replicate(Totals()))
        loss = float(totals.loss / totals.labels) if totals.labels else None
        record: Record = {'step': self.step, 'train_loss': loss}
        if loss is not None and not self.run.tasks.regression:
            record['train_accuracy'] = float(totals.correct / totals.labels)
        record['molecules_per_second'] = self._monitor.lap(self.step, loss)
        with self._monitor.paused():
            if evaluates:
                record |= {f'validation_{key}': value for key, value in self._evaluate().items()}
            if self._metric_log:
                self._metric_log.write(record)

    def _evaluate(self) -> metrics.Scores:
        scores, _ = self.evaluator.score(self.state.params, 'validation')
        _log.info('Step %d, validation: %s', self.step, metrics.describe(scores))
        score = scores[self.metric]
        if self.best.score is None or metrics.is_better(self.metric, score, self.best.score):
            self.best = Selection(self.step, score)
        else:
            self.best = self.best._replace(evaluations_since=self.best.evaluations_since + 1)
        return scores

    def _save(self) -> None:
        if self.step > self._saved_step:
            with self._monitor.paused():
                self.checkpoints.save(self.step, self.state, self.best)
            self._saved_step = self.step

    def _stop_if_diverged(self) -> None:
        if not self.state.diverged:
            return
        self.step = int(self.state.step)
        self.state = self.state._replace(diverged=np.False_)
        self._save()
        kept = f' The state after step {self.step} is saved.' if self.step else ''
        raise UserError(
            f'The loss or its gradient is not finite at step {self.step + 1}.{kept} '
            'Try a lower --config.learning_rate.'
        )

    def _is_due(self, every: int) -> bool:
        return self.step % every == 0 or self.step == self.last_step

    @property
    def _has_lost_patience(self) -> bool:
        return 0 < self.config.patience <= self.best.evaluations_since
