"""Every old module that the library answers for, and where each of its names is today.

A module's sources are lines of `<module>: <names>`, where `old=new` renames and `*` takes any name.
A module that starts with a dot is ours. `v1` and `v2` are the two forms of `tf.estimator`, and
`private` is `tensorflow.python.estimator`. In `MOVED_NAMES` and `_IN_PYTHON`, all paths are within
`tensorflow.python`.
"""

_FAMILIES = {
    "baseline": "Baseline",
    "dnn": "DNN",
    "dnn_linear_combined": "DNNLinearCombined",
    "linear": "Linear",
}


def _canned(family: str, form: str = "{0}") -> str:
    return " ".join(form.format(family + task) for task in ("Classifier", "Estimator", "Regressor"))


_HOOKS = """tensorflow.compat.v1.train: CheckpointSaverHook CheckpointSaverListener FeedFnHook
    FinalOpsHook GlobalStepWaiterHook LoggingTensorHook NanLossDuringTrainingError NanTensorHook
    ProfilerHook SecondOrStepTimer SessionRunArgs SessionRunContext SessionRunHook SessionRunValues
    StepCounterHook StopAtStepHook SummarySaverHook VocabInfo"""
_EXPORTERS = ".: BestExporter Exporter FinalExporter LatestExporter"
_PARSING = ".: classifier_parse_example_spec regressor_parse_example_spec"
_COMMON = [
    """.: BinaryClassHead Estimator EstimatorSpec EvalSpec Head LogisticRegressionHead ModeKeys
    MultiClassHead MultiHead MultiLabelHead PoissonRegressionHead RegressionHead RunConfig TrainSpec
    WarmStartSettings add_metrics train_and_evaluate""",
    _EXPORTERS,
    _HOOKS,
    _PARSING,
]
_CANNED = " ".join(map(_canned, _FAMILIES.values()))
_V1 = [*_COMMON, f".models.v1_forms: {_CANNED}"]
_EARLY_STOPPING = """.runner.early_stopping: make_early_stopping_hook stop_if_higher_hook
    stop_if_lower_hook stop_if_no_decrease_hook stop_if_no_increase_hook"""
_EXTRA_HOOKS = ".runner.extra_hooks: InMemoryEvaluatorHook make_stop_at_checkpoint_step_hook"
_EXPORT = [
    """.export: ClassificationOutput ExportOutput PredictOutput RegressionOutput
    ServingInputReceiver TensorServingInputReceiver build_all_signature_defs
    build_parsing_serving_input_receiver_fn build_raw_serving_input_receiver_fn"""
]
_INPUTS = [".: numpy_input_fn pandas_input_fn"]
_TPU_NAMES = "InputPipelineConfig RunConfig TPUConfig TPUEstimator TPUEstimatorSpec"
_TPU = [f".tpu: {_TPU_NAMES}"]
_LOGIT_FNS = ".models.logit_fns: call_logit_fn dnn_logit_fn_builder linear_logit_fn_builder"
_EXTENDERS = [".: add_metrics", ".legacy.extenders: clip_gradients_by_norm forward_features"]
_SUBMODULES = {
    "experimental": [_EARLY_STOPPING, _EXTRA_HOOKS, _LOGIT_FNS],
    "export": _EXPORT,
    "inputs": _INPUTS,
    "tpu": _TPU,
}
_HEADS = {
    "base_head": "Head",
    "binary_class_head": "BinaryClassHead",
    "multi_class_head": "MultiClassHead",
    "multi_head": "MultiHead",
    "multi_label_head": "MultiLabelHead",
    "regression_head": "LogisticRegressionHead PoissonRegressionHead RegressionHead",
    "sequential_head": "SequentialHeadWrapper",
}
_EVALUATION = [
    "tensorflow.python.training.checkpoint_utils: checkpoints_iterator wait_for_new_checkpoint",
    "tensorflow.python.training.evaluation: StopAfterNEvalsHook=_StopAfterNEvalsHook",
]
# On 2.15 `tf.contrib` belongs with the real Estimator, which the program finds by its usual name.
_IN_USE = "tensorflow.compat.v1.estimator"

_WITH_PRIVATE_PATHS = "crf data distribute framework layers rnn slim tpu training"
_TRACKING = {
    "base": ["trackable.base: *", "trackable.base: CheckpointableBase=Trackable"],
    "data_structures": ["trackable.data_structures: *"],
    "graph_view": ["checkpoint.graph_view: *"],
    "layer_utils": ["trackable.layer_utils: *"],
    "python_state": ["trackable.python_state: *"],
    "tracking": [f"trackable.{name}: *" for name in ("autotrackable", "resource", "asset")],
    "util": ["checkpoint.checkpoint: *"],
}
_IN_PYTHON = {
    **{f"training.{package}": [] for package in ("checkpointable", "tracking")},
    **{
        f"training.{package}.{name}": sources
        for package in ("checkpointable", "tracking")
        for name, sources in _TRACKING.items()
    },
    "training.checkpoint_management": ["checkpoint.checkpoint_management: *"],
    "training.saving.checkpoint_options": ["checkpoint.checkpoint_options: *"],
    "training.saving.functional_saver": ["checkpoint.functional_saver: *"],
    **{
        name: ["distribute.distribute_lib: *"]
        for name in (
            "distribute.distribution_strategy_context",
            "training.distribute",
            "training.distribution_strategy_context",
        )
    },
}
MOVED_MODULES = {
    f"python.{name}": [f"tensorflow.python.{line}" for line in lines]
    for name, lines in _IN_PYTHON.items()
}
"""The modules that have left their place in `tensorflow.python`."""

MOVED_NAMES = {
    "framework.ops": [
        "framework.tensor: Tensor disable_tensor_equality enable_tensor_equality",
        """framework.indexed_slices: IndexedSlices IndexedSlicesValue
        convert_n_to_tensor_or_indexed_slices convert_to_tensor_or_indexed_slices
        internal_convert_to_tensor_or_indexed_slices""",
        "framework.tensor_conversion: convert_to_tensor_v2 convert_to_tensor_v2_with_dispatch",
        "framework.tensor_conversion_registry: register_tensor_conversion_function",
    ],
    "ops.array_ops": ["ops.array_ops_stack: stack unstack"],
    "ops.control_flow_ops": [
        "ops.cond: cond cond_for_tf_v2",
        "ops.control_flow_assert: Assert",
        "ops.control_flow_case: case case_v2",
        "ops.control_flow_switch_case: switch_case",
        "ops.while_loop: while_loop while_loop_v2",
    ],
    "ops.functional_ops": ["ops.map_fn: map_fn"],
    "ops.random_ops": ["ops.random_crop_ops: random_crop"],
    "ops.variable_scope": [
        "ops.resource_variables_toggle: disable_resource_variables enable_resource_variables",
        "ops.variable_v1: variable=VariableV1",
    ],
    "ops.variables": [
        "ops.ref_variable: RefVariable",
        "ops.variable_v1: VariableV1 is_variable_initialized",
    ],
    "tpu.tpu": ["tpu.tpu_replication: outside_compilation"],
}
"""The names that have left a module of `tensorflow.python` for another."""

MODULES: dict[str, list[str]] = {
    **MOVED_MODULES,
    "keras_2": [],
    "v2": [*_COMMON, f".: {_CANNED}"],
    "v1": _V1,
    **{f"{form}.{name}": found for form in ("v1", "v2") for name, found in _SUBMODULES.items()},
    "package": [],
    "package.python": [],
    "private": [],
    **{
        f"private.{package}": []
        for package in ("canned", "export", "head", "hooks", "inputs", "tpu")
    },
    **{
        f"private.canned.{module}": [
            f".models.v1_forms: {_canned(family)}",
            f".: {_canned(family, '{0}V2={0}')}",
            _LOGIT_FNS,
        ]
        for module, family in _FAMILIES.items()
    },
    "private.canned.head": [
        """.models.v1_heads: LossSpec _Head=Head _summary_key=summary_key
        _BinaryLogisticHeadWithSigmoidCrossEntropyLoss=BinaryHead
        _MultiClassHeadWithSoftmaxCrossEntropyLoss=MultiClassHead
        _RegressionHeadWithMeanSquaredErrorLoss=RegressionHead
        _binary_logistic_head_with_sigmoid_cross_entropy_loss=BinaryHead
        _binary_logistic_or_multi_class_head=classification_head
        _multi_class_head_with_softmax_cross_entropy_loss=MultiClassHead
        _regression_head=regression_head""",
        ".export.signatures: _DEFAULT_SERVING_KEY=DEFAULT_KEY",
    ],
    "private.canned.metric_keys": [".legacy.keys: MetricKeys"],
    "private.canned.optimizers": [
        ".models.named_optimizers: get_optimizer_instance get_optimizer_instance_v2"
    ],
    "private.canned.parsing_utils": [_PARSING],
    "private.canned.prediction_keys": [".legacy.keys: PredictionKeys"],
    "private.early_stopping": [_EARLY_STOPPING],
    "private.estimator": [
        ".: Estimator EstimatorV2=Estimator WarmStartSettings",
        ".checkpoints.finding: _load_global_step_from_checkpoint_dir=latest_step",
        "tensorflow.compat.v1.train: VocabInfo",
    ],
    "private.estimator_lib": _V1,
    **{f"private.export.{name}": _EXPORT for name in ("export", "export_lib", "export_output")},
    "private.exporter": [_EXPORTERS],
    "private.extenders": _EXTENDERS,
    **{f"private.head.{module}": [f".: {names}"] for module, names in _HEADS.items()},
    "private.hooks.hooks": [_EXTRA_HOOKS],
    **{
        f"private.hooks.{name}": [_HOOKS]
        for name in ("basic_session_run_hooks", "session_run_hook")
    },
    **{f"private.inputs.{name}": _INPUTS for name in ("inputs", "numpy_io", "pandas_io")},
    **{f"private.{name}": [".: model_to_estimator"] for name in ("keras", "keras_lib")},
    "private.mode_keys": [".: ModeKeys"],
    "private.model_fn": [
        ".: EstimatorSpec ModeKeys _TPUEstimatorSpec=TPUEstimatorSpec",
        _LOGIT_FNS,
    ],
    "private.run_config": [".: RunConfig", ".legacy.keys: TaskType"],
    **{f"private.tpu.{name}": _TPU for name in ("tpu_config", "tpu_estimator")},
    "private.training": [".: EvalSpec TrainSpec train_and_evaluate"],
    "contrib": [],
    "contrib.estimator": [
        """.legacy.contrib_heads: binary_classification_head logistic_regression_head
        multi_class_head multi_head multi_label_head poisson_regression_head regression_head""",
        ".: TowerOptimizer replicate_model_fn",
        ".models.v1_forms: BaselineEstimator DNNEstimator LinearEstimator",
        ".models.v1_forms: DNNLinearCombinedEstimator",
        *_EXTENDERS,
        *_SUBMODULES["experimental"],
        # The real package has more, such as SDCA and the RNN estimators.
        *(f"tensorflow.compat.{form}.estimator.experimental: *" for form in ("v1", "v2")),
    ],
    "contrib.predictor": [".legacy.predictors: from_estimator from_saved_model"],
    "contrib.training": [".legacy.hparams: HParams", *_EVALUATION],
    "contrib.tpu": [f"{_IN_USE}.tpu: {_TPU_NAMES}", *_TPU, "tensorflow.compat.v1.tpu: *"],
    "contrib.crf": [
        """.legacy.crf: crf_binary_score crf_decode crf_log_likelihood crf_log_norm
        crf_sequence_score crf_unary_score viterbi_decode"""
    ],
    # Most of these are names that TensorFlow has moved, or that tf-slim has kept.
    "contrib.autograph": ["tensorflow.compat.v1.autograph: *"],
    "contrib.checkpoint": ["tensorflow.train: Checkpoint CheckpointManager"],
    "contrib.compiler": [],
    "contrib.compiler.jit": ["tensorflow.python.compiler.xla.jit: *"],
    "contrib.compiler.xla": ["tensorflow.python.compiler.xla.xla: *"],
    "contrib.distributions": ["tensorflow.compat.v1.distributions: *"],
    "contrib.eager": [
        "tensorflow.compat.v1: GradientTape enable_eager_execution executing_eagerly",
        "tensorflow: Variable defun=function py_func=py_function",
        "tensorflow.train: Checkpoint",
    ],
    "contrib.factorization": [f"{_IN_USE}.experimental: KMeansClustering=KMeans"],
    "contrib.feature_column": ["tensorflow.feature_column: *"],
    "contrib.keras": ["tensorflow.compat.v1.keras: *"],
    "contrib.lite": ["tensorflow.compat.v1.lite: *"],
    "contrib.losses": ["tf_slim.losses: *"],
    "contrib.signal": ["tensorflow.signal: *"],
    "contrib.stateless": ["tensorflow.python.ops.stateless_random_ops: *"],
    "contrib.tensorboard": [],
    "contrib.tensorboard.plugins": [],
    "contrib.tensorboard.plugins.projector": ["tensorboard.plugins.projector: *"],
    "contrib.util": ["tensorflow: make_ndarray make_tensor_proto constant_value=get_static_value"],
    "contrib.cluster_resolver": ["tensorflow.distribute.cluster_resolver: *"],
    "contrib.data": [
        """.legacy.old_arguments: batch_and_drop_remainder padded_batch_and_drop_remainder
        sloppy_interleave""",
        "tensorflow.compat.v1.data.experimental: *",
        "tensorflow.compat.v1.data: Dataset FixedLengthRecordDataset Iterator TFRecordDataset",
        "tensorflow.compat.v1.data: TextLineDataset",
    ],
    "contrib.distribute": [
        """.legacy.old_arguments: AllReduceCrossDeviceOps=all_reduce_cross_device_ops
        AllReduceCrossTowerOps=all_reduce_cross_device_ops MirroredStrategy
        CollectiveAllReduceStrategy=collective_all_reduce_strategy
        ParameterServerStrategy=parameter_server_strategy""",
        """tensorflow.compat.v1.distribute: * DistributionStrategy=Strategy
        ReductionToOneDeviceCrossDeviceOps=ReductionToOneDevice
        ReductionToOneDeviceCrossTowerOps=ReductionToOneDevice
        get_distribution_strategy=get_strategy get_tower_context=get_replica_context
        has_distribution_strategy=has_strategy""",
    ],
    "contrib.lookup": [
        ".legacy.old_arguments: index_table_from_tensor index_to_string_table_from_tensor",
        """tensorflow.python.ops.lookup_ops: HashTable KeyValueTensorInitializer MutableHashTable
        TextFileInitializer index_table_from_file
        index_to_string_table_from_file FastHashSpec HasherSpec
        IdTableWithHashBuckets StrongHashSpec TextFileIdTableInitializer TextFileIndex
        TextFileStringTableInitializer MutableDenseHashTable=DenseHashTable""",
    ],
    "contrib.rnn": [
        ".legacy.block_cell: LSTMBlockCell",
        ".legacy.fused_lstm: LSTMBlockFusedCell TimeReversedFusedRNN",
        "tensorflow.compat.v1.nn.rnn_cell: *",
        "tensorflow.compat.v1.nn: static_bidirectional_rnn static_rnn static_state_saving_rnn",
    ],
    "contrib.summary": [
        """tensorflow.python.ops.summary_ops_v2: all_summary_ops=all_v2_summary_ops
        always_record_summaries audio create_file_writer flush generic histogram image
        never_record_summaries record_summaries_every_n_global_steps scalar
        should_record_summaries summary_writer_initializer_op SummaryWriter create_noop_writer
        create_summary_file_writer=create_file_writer eval_dir graph=graph_v1 import_event
        initialize"""
    ],
    "contrib.framework": [
        "tensorflow: CriticalSection nest sort argsort is_tensor",
        "tensorflow.python.framework.ops: get_name_scope prepend_name_scope strip_name_scope",
        "tensorflow.python.framework.smart_cond: smart_case smart_cond smart_constant_value",
        "tensorflow.python.util.deprecation: deprecated deprecated_arg_values deprecated_args",
        """tensorflow.compat.v1.train: create_global_step get_global_step get_or_create_global_step
        init_from_checkpoint list_variables load_checkpoint load_variable""",
        "tf_slim: *",
    ],
    "contrib.layers": ["tf_slim: *"],
    "contrib.metrics": ["tf_slim.metrics: *"],
    "contrib.learn": [".: ModeKeys"],
    "contrib.slim": ["tf_slim: *"],
    "contrib.slim.nets": ["tf_slim.nets: *"],
    # These are the private paths within `tf.contrib` that programs import.
    **{f"contrib.{name}.python": [] for name in _WITH_PRIVATE_PATHS.split()},
    "contrib.layers.python.layers": ["tf_slim.layers: *", "tf_slim: *"],
    "contrib.training.python.training": [],
    "contrib.training.python.training.hparam": [".legacy.hparams: HParams"],
    "contrib.training.python.training.evaluation": _EVALUATION,
    "contrib.tpu.python.tpu": [],
    "contrib.tpu.python.ops": [],
    "contrib.tpu.python.ops.tpu_ops": ["tensorflow.python.tpu.ops.tpu_ops: *"],
    **{
        f"contrib.tpu.python.tpu.{name}": [f"tensorflow.python.tpu.{name}: *"]
        for name in ("bfloat16", "device_assignment", "tpu", "tpu_feed", "tpu_function")
    },
    "contrib.crf.python.ops": [],
    "contrib.data.python.ops": [],
    "contrib.framework.python.ops": ["tf_slim.ops: *", "tf_slim: *"],
    "contrib.slim.python.slim": ["tf_slim: *"],
    "contrib.rnn.python.ops": [],
}

PATHS = {
    "contrib": "estimator_heads.contrib",
    "package": "tensorflow_estimator",
    "keras_2": "tensorflow.keras.experimental",
    "private": "tensorflow.python.estimator",
    "python": "tensorflow.python",
    "v1": "tensorflow.compat.v1.estimator",
    "v2": "tensorflow.estimator",
}
"""What each family of the table calls itself."""

LINKS = {
    "contrib.crf.python.ops.crf": "contrib.crf",
    "contrib.distribute.python.mirrored_strategy": "contrib.distribute",
    "contrib.rnn.python.ops.lstm_ops": "contrib.rnn",
    "contrib.slim.python.slim.nets": "contrib.slim.nets",
    **{
        f"contrib.data.python.ops.{name}": "contrib.data"
        for name in ("batching", "grouping", "interleave_ops", "shuffle_ops")
    },
    "package.estimator": "v2",
    "package.python.estimator": "private",
    **{
        f"contrib.tpu.python.tpu.tpu_{name}": "contrib.tpu"
        for name in ("config", "estimator", "optimizer")
    },
}
"""The submodules that are other modules of the table."""
