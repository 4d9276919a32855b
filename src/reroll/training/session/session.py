"""The life of a run around its training loop: it opens or resumes, evaluates, saves, and finishes or stops."""

import os
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from reroll.distributed import ranks
from reroll.errors import AlarmStop, RerollError, StorageError, first_line
from reroll.models.network import Network
from reroll.records import Group
from reroll.reports.pages import write_report
from reroll.rollouts.summaries import groups_by_task
from reroll.runs import storage
from reroll.runs.alarms import Monitor
from reroll.runs.display import Display
from reroll.runs.folder import (
    ANSWERS,
    NoWriter,
    Run,
    RunWriter,
    lock_folder,
    previous_run,
    snapshot_folder,
)
from reroll.runs.held_out.scores import read_evaluations
from reroll.runs.kept_rows import write_kept_rows
from reroll.runs.progress import Progress
from reroll.runs.trackers import Trackers
from reroll.terminal import log
from reroll.training.checkpoints import Checkpoints, read_checkpoint, update_of
from reroll.training.session.allocator import keeping_freed_memory
from reroll.training.session.best import BestModel
from reroll.training.session.model_folders import ModelFolders
from reroll.training.session.recorder import Recorder
from reroll.training.session.signals import Signals
from reroll.training.session.state import Trainer, TrainState
from reroll.training.setup.job import Job
from reroll.training.setup.resuming import changes_since, check_same_run, is_complete
from reroll.training.update.optimizer import Optimizer

# The report is drawn again this often, unless that would take more than this share of the run's time.
_REPORT_EVERY_SECONDS = 30.0
_REPORT_SHARE = 0.03
# Schedulers commonly allow 30 seconds between SIGTERM and SIGKILL.
_SECONDS_TO_WAIT_WHEN_STOPPING = 15.0


class Session:
    """Runs a training loop inside a run folder, and does all that is due between its updates."""

    def __init__(
        self, job: Job, network: Network, optimizer: Optimizer, trainer: Trainer, progress: Progress
    ) -> None:
        self.progress = progress
        self._job = job
        self._options = job.options
        self._network = network
        # The path is absolute, since a user's function may change the working directory.
        self._out = job.inputs.out.absolute()

        self._monitor = Monitor(muted=frozenset(job.options.mute))
        self._state = TrainState(trainer, optimizer, progress, job.callbacks, self._monitor)
        self._checkpoints = Checkpoints(
            self._out / "checkpoints", job.options.keep_checkpoints, network.is_sharded
        )
        self._models = ModelFolders(self._out, network, job.inputs.setup.encoder, job.options.merge_adapter)
        self._best = BestModel(self._out, self._models, self._monitor)
        self._signals = Signals(self._state.is_consistent)
        self._writer: RunWriter = NoWriter()  # The main rank gets a real one when the folder is opened.

        self._checkpoint_update = 0  # the update of the last checkpoint
        self._alarms_before_resuming = 0
        self._report_due = time.monotonic() + _REPORT_EVERY_SECONDS

    def run(self, loop: Callable[["Session"], None]) -> Run:
        """Open or resume the run, call `loop`, and then finish the run, or save it if anything stops it.

        `loop` makes updates until `progress` is finished, and calls `record` after each.
        """
        with ExitStack() as stack:
            previous, checkpoint = ranks.on_main(lambda: self._take_folder(stack))
            if previous and ranks.on_main(lambda: is_complete(previous, self._job.info, checkpoint)):
                log.warning("The run in %s has already finished, and stays as it is.", self._job.inputs.out)
                return Run(self._job.inputs.out, previous.info)

            if previous and checkpoint:
                self._resume(previous, checkpoint)
            else:
                self._begin()
            self._start_watching(stack)
            try:
                self._between_updates()
                loop(self)
                self._finish()
            except BaseException as error:
                self._stop(error)
                raise

        # The caller gets the path as it was given, unless the working directory has changed since.
        is_still_valid = self._job.inputs.out.absolute() == self._out
        path = self._job.inputs.out if is_still_valid else self._out
        return ranks.on_main(lambda: Run.open(path))

    def begin_round(self, metrics: dict[str, Any]) -> bool:
        """Tell the callbacks that a new batch of rollouts has been sampled, and return whether training continues."""
        wants_to_stop = self._tell_callbacks("on_round", metrics)
        if wants_to_stop:
            self._between_updates()  # No update follows, so the last evaluation and checkpoint are due now.
        return not self.progress.stopped_early

    def see_groups(self, groups: list[Group]) -> None:
        """Record which newly sampled episodes failed, for the alarms. Any alarm is raised at the next update."""
        for task, task_groups in groups_by_task(groups).items():
            episodes = [episode for group in task_groups for episode in group.episodes]
            self._monitor.failures.see_round(episodes, task)

    def record(
        self, metrics: dict[str, Any], samples: Sequence[dict[str, Any]] = (), ends_round: bool = False
    ) -> None:
        """Log and count the update that was just made. Then evaluate and save, if either is due.

        `ends_round` says that it was the last update on its batch of rollouts.
        """
        metrics = {"update": self.progress.updates + 1, **metrics}
        with self._signals.held(), storage.writing(self._out):
            self._recorder.update(metrics, samples)
            if ends_round:
                self.progress.rounds += 1
            self.progress.updates += 1
        # If any rank has had Ctrl-C or SIGTERM, all of them stop here together.
        self._signals.agree()
        self._recorder.show(metrics, samples, self.progress)
        self._tell_callbacks("on_update", metrics)
        self._between_updates()

    def _take_folder(self, stack: ExitStack) -> tuple[Run | None, Path | None]:
        """Lock the run's folder until `stack` closes. Returns any run to go on with, and its newest checkpoint."""
        lock = lock_folder(self._out)
        stack.callback(lock.release)
        storage.tidy(self._out)
        storage.tidy(self._out / "checkpoints")

        # The folder was checked before, but another run may have begun in it while the model loaded.
        previous = previous_run(self._out, self._options.resume, self._options.overwrite)
        check_same_run(previous, self._job.info, self._options.is_steered)
        if previous is None:
            return None, None
        return previous, self._checkpoints.find_latest()

    def _begin(self) -> None:
        """Start a new run. A trial save comes first, so that a failure leaves any run in the folder untouched."""
        self._models.rehearse()
        identity: dict[str, Any] = {"id": uuid.uuid4().hex[:12], "best": None, "changes": []}
        ranks.on_main(lambda: self._open_folder(identity, replace=True))

    def _resume(self, previous: Run, path: Path) -> None:
        """Go back to the checkpoint at `path`, and forget all that the run wrote after it."""
        update = update_of(path)

        def reopen_folder() -> None:
            changes = changes_since(previous, self._job.info, update)
            identity = {"id": previous.info["id"], "best": previous.info.get("best"), "changes": changes}
            self._open_folder(identity, replace=False)
            with storage.writing(self._out):
                for snapshot in (self._out / "snapshots").glob("update-*"):
                    if update_of(snapshot) > update:
                        storage.remove(snapshot)

        ranks.on_main(reopen_folder)
        checkpoint = read_checkpoint(path)
        self._state.load_state_dict(checkpoint)
        self._checkpoint_update = update
        # Alarms from before this point must not stop the run a second time.
        self._alarms_before_resuming = len(self._monitor.alarms)
        self.progress.stopped_early = self._monitor.is_out_of_patience(self._options.patience)

        self._writer.rewind(checkpoint.state["log_sizes"])
        self._monitor.evaluations = ranks.on_main(lambda: read_evaluations(self._out))
        with storage.writing(self._out):
            self._best.rewind(update, best_when_stopped=previous.info.get("best"))
        self._best.prune(self._checkpoints)
        self._update_info(resumed_from=update)

    def _open_folder(self, identity: dict[str, Any], replace: bool) -> None:
        """Write run.json and the held-out rows. With `replace`, what an earlier run wrote is deleted first.

        `identity` has the run's id, its best evaluation so far, and the options that resuming has changed.
        """
        info = {**identity, "directory": os.getcwd(), **self._job.info}
        held_out = self._job.inputs.held_out
        with storage.writing(self._out):
            self._writer = RunWriter(self._out, info, replace)
            if held_out:
                write_kept_rows(self._out, (example.columns for example in held_out.examples))

    def _start_watching(self, stack: ExitStack) -> None:
        """Start the trackers, the progress display and the signal handlers, which all end when `stack` closes."""
        is_main = ranks.is_main()
        tracker_names = self._options.track if is_main else []
        trackers = Trackers(tracker_names, self._out, self._writer.info, self.progress.updates)
        is_quiet = self._options.quiet or not is_main
        display = Display(self._options.command, is_quiet, self.progress.fraction())
        stack.enter_context(closing(trackers))
        stack.enter_context(display)
        stack.enter_context(self._signals.handled())
        stack.enter_context(keeping_freed_memory(self._network.device))
        self._recorder = Recorder(self._writer, self._monitor, trackers, display)

    def _tell_callbacks(self, event: str, logged: dict[str, Any]) -> bool:
        """Pass an event to the callbacks. If one asks to end the run, note that and return True."""
        wants_to_stop = self._job.callbacks.wants_to_stop(event, lambda: Run.open(self._out), logged)
        self.progress.stopped_early |= wants_to_stop
        return wants_to_stop

    def _between_updates(self) -> None:
        """Do whatever is due now: evaluate, save, stop at an alarm, or draw the report again."""
        evaluates = self._is_evaluation_due()
        if evaluates:
            self._evaluate()
        if self.progress.updates % self._options.save_every == 0 or self.progress.finished:
            # An evaluation changes the run's state, so a checkpoint of this same update would be out of date.
            self._save(again=evaluates)
        if self.progress.finished:
            return
        self._stop_at_alarm()
        if time.monotonic() > self._report_due:
            self._refresh_report()

    def _stop_at_alarm(self) -> None:
        """Stop the run if an alarm that `stop_on` names has been raised since it began or last resumed."""
        new_alarms = self._monitor.alarms[self._alarms_before_resuming :]
        for alarm in new_alarms:
            if alarm["name"] in self._options.stop_on:
                raise ranks.on_all_ranks(AlarmStop(f"The alarm {alarm['name']} stopped the run."))

    def _is_evaluation_due(self) -> bool:
        """Whether to evaluate on held-out data now: at the start, at the end, and every `eval_every` updates."""
        updates = self.progress.updates
        if self._job.inputs.held_out is None or self._monitor.evaluated_at == updates:
            return False
        every = self._options.eval_every
        return updates == 0 or self.progress.finished or (every > 0 and updates % every == 0)

    def _evaluate(self) -> None:
        """Score the held-out data, log the result, and keep the model if it is the best so far."""
        updates = self.progress.updates
        result = {"update": updates, **self._state.trainer.evaluate(updates)}
        answers = result.pop("answers", None)
        with self._signals.held(), storage.writing(self._out):
            if answers:
                self._writer.append(ANSWERS, [{"update": updates, **answers}])
            if self._monitor.is_best(result["score"]):
                self._best.replace(last_checkpoint=self._checkpoint_update)
            stops_early = self._monitor.would_end_patience(result["score"], self._options.patience)
            self._recorder.evaluation(result, answers, is_final=self.progress.finished or stops_early)
            self.progress.stopped_early |= self._monitor.is_out_of_patience(self._options.patience)
        self._tell_callbacks("on_evaluation", result)

    def _save(self, again: bool = False, timeout: float | None = None) -> None:
        """Write a checkpoint, unless this update has one. With `again`, it is written anew even then.

        `timeout` is how long to wait for a round that a server is sampling ahead.
        """
        updates = self.progress.updates
        if updates == 0 or (updates == self._checkpoint_update and not again):
            return
        with self._signals.held(), storage.writing(self._out):
            checkpoint = self._state.state_dict(self._writer.log_sizes(), timeout)
            self._checkpoints.save(updates, checkpoint)
            self._checkpoint_update = updates
            self._best.prune(self._checkpoints)
            # Running out of memory lowers the size of a micro-batch, and a resumed run reads it from run.json.
            options = self._job.info["options"] | {"micro_batch_tokens": self._job.micro_batch.tokens}
            self._update_info(options=options)

    def _refresh_report(self) -> None:
        """Draw the report again. A page that cannot be drawn must not end a run, or hide why it ended."""
        started = time.monotonic()
        try:
            if ranks.is_main():
                write_report([self._out], self._out)
        except Exception as error:
            log.warning("The report could not be written: %s.", first_line(error))
        seconds = time.monotonic() - started
        # A report that is slow to draw is drawn less often, so that it takes a small fraction of the run's time.
        self._report_due = started + max(_REPORT_EVERY_SECONDS, seconds / _REPORT_SHARE)

    def _finish(self) -> None:
        """Write the final model and the report, and mark the run as finished."""
        with storage.writing(self._out):
            self._models.write_final()
            self._update_info(status="finished", stopped_early=self.progress.stopped_early)
            if ranks.is_main():
                write_report([self._out], self._out)
        self._recorder.conclude()

    def _stop(self, error: BaseException) -> None:
        """Save all that can still be saved of a run that `error` has stopped, and say how to go on with it."""
        status = "interrupted" if isinstance(error, KeyboardInterrupt | AlarmStop) else "failed"
        disk_works = not isinstance(error, StorageError)
        # Sharded weights can be saved only if every rank stops here together.
        has_all_weights = ranks.is_on_all_ranks(error) or not self._network.is_sharded
        try:
            if disk_works and has_all_weights and self._state.is_consistent():
                self._save(timeout=_SECONDS_TO_WAIT_WHEN_STOPPING)
            with storage.writing(self._out):
                self._update_info(status=status, error=first_line(error))
            if disk_works:
                self._keep_a_python_model()
                self._refresh_report()
        except KeyboardInterrupt:
            self._update_info(status="interrupted")
        except RerollError as failure:
            log.warning("%s", failure)
        log.warning(
            "The run in %s is saved up to update %d. `reroll resume`, or --resume, goes on with it.",
            self._job.inputs.out,
            self._checkpoint_update,
        )

    def _keep_a_python_model(self) -> None:
        """Save the whole model of a stopped run, if the user passed the model or the tokenizer as a Python object.

        A checkpoint has only weights, and no later command could rebuild such an object to load them into.
        """
        python_objects = self._job.info["python_objects"]
        came_from_python = "model" in python_objects or "tokenizer" in python_objects
        has_checkpoint_of_last_update = (
            self._checkpoint_update > 0 and self._checkpoint_update == self.progress.updates
        )
        is_at_checkpoint = has_checkpoint_of_last_update and self._state.is_consistent()
        if came_from_python and is_at_checkpoint and not self._network.is_sharded:
            self._models.write_to(snapshot_folder(self._out, self._checkpoint_update))

    def _update_info(self, **values: Any) -> None:
        """Write `values` to run.json, along with how far the run has come."""
        self._writer.update_info(
            updates=self.progress.updates,
            alarms=self._monitor.alarms,
            best=self._monitor.best,
            checkpoint=self._checkpoint_update,
            **values,
        )
