"""Every old module that the library answers for, and where each of its names is today.

A module's sources are lines of `<module>: <names>`, where `old=new` renames and `*` takes any name.
A module that starts with a dot is ours. `v1` and `v2` are the two forms of `tf.estimator`, and
`private` is `tensorflow.python.estimator`.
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
# On 2.15 `tf.contrib` belongs with the real Estimator, which the program finds by its usual name.
_IN_USE = "tensorflow.compat.v1.estimator"

MODULES: dict[str, list[str]] = {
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
    ],
    "contrib.predictor": [".legacy.predictors: from_estimator from_saved_model"],
    "contrib.training": [".legacy.hparams: HParams", "tensorflow.train: checkpoints_iterator"],
    "contrib.tpu": [f"{_IN_USE}.tpu: {_TPU_NAMES}", *_TPU, "tensorflow.compat.v1.tpu: *"],
    # These are names that TensorFlow has only moved.
    "contrib.cluster_resolver": ["tensorflow.distribute.cluster_resolver: *"],
    "contrib.data": ["tensorflow.compat.v1.data.experimental: *"],
    "contrib.distribute": ["tensorflow.compat.v1.distribute: *"],
    "contrib.lookup": [
        """tensorflow.python.ops.lookup_ops: HashTable KeyValueTensorInitializer MutableHashTable
        TextFileInitializer index_table_from_file index_table_from_tensor
        index_to_string_table_from_file index_to_string_table_from_tensor"""
    ],
    "contrib.rnn": [
        "tensorflow.compat.v1.nn.rnn_cell: *",
        "tensorflow.compat.v1.nn: static_bidirectional_rnn static_rnn",
    ],
    "contrib.summary": [
        """tensorflow.python.ops.summary_ops_v2: all_summary_ops=all_v2_summary_ops
        always_record_summaries audio create_file_writer flush generic histogram image
        never_record_summaries record_summaries_every_n_global_steps scalar
        should_record_summaries summary_writer_initializer_op"""
    ],
    "contrib.framework": [
        "tensorflow: nest sort argsort is_tensor",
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
    **{f"contrib.{name}.python": [] for name in ("layers", "tpu", "training")},
    "contrib.layers.python.layers": ["tf_slim.layers: *", "tf_slim: *"],
    "contrib.training.python.training": [],
    "contrib.training.python.training.hparam": [".legacy.hparams: HParams"],
    "contrib.tpu.python.tpu": [],
}

PATHS = {
    "contrib": "estimator_heads.contrib",
    "package": "tensorflow_estimator",
    "private": "tensorflow.python.estimator",
    "v1": "tensorflow.compat.v1.estimator",
    "v2": "tensorflow.estimator",
}
"""What each family of the table calls itself."""

LINKS = {
    "package.estimator": "v2",
    "package.python.estimator": "private",
    **{
        f"contrib.tpu.python.tpu.tpu_{name}": "contrib.tpu"
        for name in ("config", "estimator", "optimizer")
    },
}
"""The submodules that are other modules of the table."""

GENERAL_ADVICE = (
    "TensorFlow 2.15 has the whole of tf.estimator; docs/migration.md lists what is here."
)
ADVICE = {
    ("BoostedTrees", "boosted_trees"): "Use TensorFlow Decision Forests, or a DNNClassifier.",
    ("LinearSDCA",): 'Give the linear model optimizer="Ftrl".',
    ("KMeans",): "Use scikit-learn's MiniBatchKMeans.",
    ("RNN",): "Write a model_fn with a Keras RNN, and end it in a head or SequentialHeadWrapper.",
}
"""What to use for a name that is missing, by how the name starts."""

CONTRIB_ADVICE = (
    "Only tf.contrib's estimator, tpu, training and predictor names are here, with those that "
    "TensorFlow has moved and tf-slim's layers. Other names need another source."
)
