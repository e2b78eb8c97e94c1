"""Exporters, which decide after each evaluation whether to write a SavedModel."""

import abc
import math
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from estimator_heads.export import atomic
from estimator_heads.runner import arguments, events
from estimator_heads.runner.estimator import Estimator
from estimator_heads.runner.events import Results

ReceiverFn = Callable[[], Any]
_UNNAMED_EVALUATION = "eval/*.tfevents.*"


class Exporter(abc.ABC):
    """What `EvalSpec` takes as `exporters`. Each gets the directory `export/<name>`."""

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def export(
        self,
        estimator: Estimator,
        export_path: str,
        checkpoint_path: str,
        eval_result: Results,
        is_the_final_export: bool,
    ) -> bytes | None:
        """The directory of the new export, or `None` if this checkpoint gets none."""


class _SavedModels(Exporter):
    """Exports the checkpoints that a subclass `_wants`, and keeps the newest exports."""

    def __init__(
        self,
        name: str,
        serving_input_receiver_fn: ReceiverFn,
        assets_extra: Mapping[str, Any] | None = None,
        as_text: bool = False,
        exports_to_keep: int | None = 5,
    ) -> None:
        arguments.check_function("serving_input_receiver_fn", serving_input_receiver_fn, [])
        arguments.check_number("exports_to_keep", exports_to_keep, at_least=1)
        self._name, self._keep = name, exports_to_keep
        self._receiver_fn = serving_input_receiver_fn
        self._options: dict[str, Any] = {"assets_extra": assets_extra, "as_text": as_text}

    @property
    def name(self) -> str:
        return self._name

    def export(
        self,
        estimator: Estimator,
        export_path: str,
        checkpoint_path: str,
        eval_result: Results,
        is_the_final_export: bool,
    ) -> bytes | None:
        if not self._wants(estimator, export_path, eval_result, is_the_final_export):
            return None
        path = estimator.export_saved_model(
            export_path, self._receiver_fn, checkpoint_path=checkpoint_path, **self._options
        )
        for old in atomic.versions(export_path)[: -self._keep] if self._keep else ():
            atomic.withdraw(old)
        return path

    def _wants(self, estimator: Estimator, path: str, result: Results, is_final: bool) -> bool:
        return True


class LatestExporter(_SavedModels):
    """Exports every evaluated checkpoint, and keeps the last `exports_to_keep` exports.

    Example:
        `EvalSpec(held_out_fn, exporters=[LatestExporter("latest", receiver_fn)])`
    """


class FinalExporter(_SavedModels):
    """Exports the last checkpoint of training.

    Example:
        `EvalSpec(held_out_fn, exporters=[FinalExporter("final", receiver_fn)])`
    """

    def __init__(
        self,
        name: str,
        serving_input_receiver_fn: ReceiverFn,
        assets_extra: Mapping[str, Any] | None = None,
        as_text: bool = False,
    ) -> None:
        super().__init__(name, serving_input_receiver_fn, assets_extra, as_text, None)

    def _wants(self, estimator: Estimator, path: str, result: Results, is_final: bool) -> bool:
        return is_final


def _has_lower_loss(best_eval_result: Results, current_eval_result: Results) -> bool:
    return bool(current_eval_result["loss"] < best_eval_result["loss"])


class BestExporter(_SavedModels):
    """Exports a checkpoint if `compare_fn(best_eval_result, current_eval_result)` prefers it.

    The default prefers a lower loss. After a restart, the best so far is read from the event files.

    Example:
        `EvalSpec(held_out_fn, exporters=[BestExporter("best", receiver_fn)])`
    """

    def __init__(
        self,
        name: str = "best_exporter",
        serving_input_receiver_fn: Any = None,
        event_file_pattern: str | None = _UNNAMED_EVALUATION,
        compare_fn: Callable[[Results, Results], bool] = _has_lower_loss,
        assets_extra: Mapping[str, Any] | None = None,
        as_text: bool = False,
        exports_to_keep: int | None = 5,
    ) -> None:
        super().__init__(name, serving_input_receiver_fn, assets_extra, as_text, exports_to_keep)
        self._pattern, self._is_better = event_file_pattern, compare_fn
        self._best: dict[str, Results] = {}  # By export path.

    def _wants(self, estimator: Estimator, path: str, result: Results, is_final: bool) -> bool:
        if path not in self._best and atomic.versions(path):
            for earlier in self._history(estimator, result).values():
                if earlier["global_step"] != result["global_step"]:
                    self._improves(path, earlier)
        return self._improves(path, result)

    def _improves(self, path: str, result: Results) -> bool:
        if math.isnan(result.get("loss", 0)):  # Nothing could ever beat it.
            return False
        if path in self._best and not self._is_better(self._best[path], result):
            return False
        self._best[path] = result
        return True

    def _history(self, estimator: Estimator, result: Results) -> dict[int, Results]:
        if not self._pattern:
            return {}
        if self._pattern == _UNNAMED_EVALUATION:
            # The `EvalSpec` may have a name: its directory is the one that holds this result.
            for directory in tf.io.gfile.glob(f"{estimator.eval_dir()}*"):
                history = events.read_results(events.files_in(directory))
                if history.get(result["global_step"], {}).get("loss") == result.get("loss"):
                    return history
        return events.read_results(tf.io.gfile.glob(f"{estimator.model_dir}/{self._pattern}"))
