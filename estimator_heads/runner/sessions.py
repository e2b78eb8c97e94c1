"""Starts a task's server, and the sessions that restore or initialize a model."""

import copy
import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from estimator_heads import compat
from estimator_heads.checkpoints import finding
from estimator_heads.hooks import Scaffold, Session
from estimator_heads.runner.run_config import RunConfig, one_model_dir
from estimator_heads.type_aliases import Hook, Path

_train = tf.compat.v1.train
_servers: dict[str, tf.distribute.Server] = {}  # A server cannot stop, so each is started once.


class WarmStartSettings(NamedTuple):
    """Where a model with no checkpoint of its own gets its first weights.

    The fields are passed to `tf.compat.v1.train.warm_start`.

    Attributes:
        ckpt_to_initialize_from: A checkpoint, a directory of checkpoints or a SavedModel.
        vars_to_warm_start: A regular expression for the names of trainable variables, or a list of
            such expressions or of variables, which need not be trainable.
        var_name_to_vocab_info: A `VocabInfo` for each variable whose vocabulary has changed.
        var_name_to_prev_var_name: The name in the source of each variable that has been renamed.

    Example:
        `Estimator(model_fn, warm_start_from=WarmStartSettings("pretrained", "encoder/.*"))`
    """

    ckpt_to_initialize_from: Path
    vars_to_warm_start: str | Sequence[str] | Sequence[tf.Variable] | None = ".*"
    var_name_to_vocab_info: Mapping[str, tf.compat.v1.train.VocabInfo] | None = None
    var_name_to_prev_var_name: Mapping[str, str] | None = None


def completed_config(config: RunConfig, model_dir: Path | None) -> RunConfig:
    """A copy of an Estimator's config in which `model_dir` and `session_config` are set.

    On TensorFlow 2.15, `config` may also be `tf.estimator`'s own.
    """
    if compat.HAS_ESTIMATOR and isinstance(config, compat.estimator_class("RunConfig", RunConfig)):
        names = [field.name for field in dataclasses.fields(RunConfig)]
        settings: dict[str, Any] = {name: getattr(config, name, None) for name in names}
        config = RunConfig(**settings)
    if not isinstance(config, RunConfig):
        raise ValueError(f"Estimator: config must be a RunConfig, got {config!r}.")
    if not (directory := one_model_dir(model_dir, config.model_dir)):
        directory = tempfile.mkdtemp()
        tf.get_logger().warning("No model_dir was given, so the model goes to %s.", directory)
    return config.replace(model_dir=directory, session_config=session_config(config))


def session_config(config: RunConfig) -> tf.compat.v1.ConfigProto:
    """The user's session settings, or soft placement, with what a cluster needs."""
    proto = copy.deepcopy(config.session_config)
    if proto is None:
        proto = tf.compat.v1.ConfigProto(allow_soft_placement=True)
        proto.graph_options.rewrite_options.meta_optimizer_iterations = "ONE"
        cpus = tf.config.get_logical_device_configuration(tf.config.list_physical_devices("CPU")[0])
        if cpus:  # A session does not see the logical CPUs of the eager context by itself.
            proto.device_count["CPU"] = len(cpus)
    if config.num_ps_replicas and config.task_type != "ps" and not proto.device_filters:
        # Otherwise a trainer waits for all the others, and fails when one of them does.
        proto.device_filters.extend(["/job:ps", f"/job:{config.task_type}/task:{config.task_id}"])
    return proto


def start_server(config: RunConfig) -> tf.distribute.Server | None:
    """Starts this task's server, unless it is running, and returns it.

    The result is `None` outside a cluster, and under a multi-worker strategy that was made eagerly,
    which has started a server of its own.
    """
    strategy, proto = config.train_distribute, session_config(config)
    if config.master and config.master not in _servers and not compat.has_server(strategy):
        proto = strategy.update_config_proto(proto) if strategy else proto
        proto.ClearField("device_filters")
        _servers[config.master] = tf.distribute.Server(
            config.cluster_spec, config.task_type, config.task_id, config.protocol, proto
        )
    return _servers.get(config.master)


def scaffold_for(scaffold: Scaffold, config: RunConfig) -> Scaffold:
    """The spec's scaffold, with a saver that follows the config unless the model has its own."""
    if scaffold.saver is None and not tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SAVERS):
        saver = _train.Saver(
            sharded=True,
            max_to_keep=config.keep_checkpoint_max,
            keep_checkpoint_every_n_hours=config.keep_checkpoint_every_n_hours or float("inf"),
            defer_build=True,  # Hooks may still add variables.
            save_relative_paths=True,
        )
        tf.compat.v1.add_to_collection(tf.compat.v1.GraphKeys.SAVERS, saver)
    return _train.Scaffold(copy_from_scaffold=scaffold)


class TrainingSessions(_train.SessionCreator):  # type: ignore[misc, name-defined]
    """Makes the first session of a training run, and another whenever a server was lost."""

    def __init__(self, config: RunConfig, scaffold: Scaffold) -> None:
        self._config, self._scaffold = config, scaffold

    def create_session(self) -> Session:
        config, scaffold = self._config, self._scaffold.finalize()
        strategy, proto = config.train_distribute, config.session_config
        if config.num_ps_replicas and not config.is_chief:
            # The variables are on the parameter servers, where only the chief initializes them.
            manager = _train.SessionManager(
                scaffold.local_init_op,
                scaffold.ready_op,
                scaffold.ready_for_local_init_op,
                recovery_wait_secs=1,
                local_init_feed_dict=scaffold.local_init_feed_dict,
            )
            timeout = config.session_creation_timeout_secs
            return manager.wait_for_session(config.master, proto, timeout)
        session = _train.ChiefSessionCreator(
            scaffold,
            config.master,
            strategy.update_config_proto(proto) if strategy else proto,
            checkpoint_filename_with_path=finding.last_whole(config.model_dir),
        ).create_session()
        # Tell the saver of earlier runs' checkpoints, so that it deletes them in their turn.
        scaffold.saver.recover_last_checkpoints(finding.recorded(config.model_dir))
        return session


def reading_session(
    config: RunConfig, scaffold: Scaffold, checkpoint: str | None, hooks: Sequence[Hook]
) -> tf.compat.v1.train.MonitoredSession:
    """A session that evaluates or predicts from `checkpoint`, or from new weights without one."""
    creator = _train.ChiefSessionCreator(
        scaffold,
        config.evaluation_master,
        config.session_config,
        checkpoint_filename_with_path=checkpoint,
    )
    return _train.MonitoredSession(creator, hooks)
