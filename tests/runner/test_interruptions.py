"""A job that is killed or pre-empted ends as one that was not."""

import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.export.atomic import versions
from estimator_heads.runner import events
from tests.runner import programs
from tests.runner.programs import line_input, line_model, line_weight, v1
from tests.stacks import child_environment

FILE_OPERATIONS = [
    *((tf.io.gfile, name) for name in ("makedirs", "remove", "rename", "rmtree")),
    (tf.io.gfile.GFile, "close"),
    (v1.train.Saver, "save"),
    (v1.train.Saver, "export_meta_graph"),
    (v1.summary.FileWriter, "flush"),
]
BATCHES = [[1.0], [3.0], [2.0], [1.0], [2.0], [3.0], [1.0], [2.0]]


def changing_input():
    x = tf.constant(BATCHES)[..., None]
    return tf.data.Dataset.from_tensor_slices(({"x": x}, 2 * x))


def run_job(directory, receiver=programs.line_receiver):
    """Its best checkpoint is that of step 2, and it ends at step 3."""

    def held_out():
        return {"x": tf.ones([1, 1])}, tf.constant([[programs.descend(BATCHES[:2])]], tf.float32)

    config = eh.RunConfig(directory, None, None, 1, keep_checkpoint_max=2, log_step_count_steps=0)
    estimator = eh.Estimator(line_model, config=config)
    exporters = [
        eh.BestExporter("best", receiver, exports_to_keep=1),
        eh.FinalExporter("final", receiver),
    ]
    train_spec = eh.TrainSpec(changing_input, 3, [eh.CheckpointInputPipelineHook(estimator)])
    eval_spec = eh.EvalSpec(held_out, 1, "held_out", None, exporters, throttle_secs=0)
    eh.train_and_evaluate(estimator, train_spec, eval_spec)


def listing(directory):
    names = (str(path.relative_to(directory)) for path in directory.rglob("*"))
    return sorted(re.sub(r"\d{10}|temp-\w+", "*", name) for name in names if "tfevents" not in name)


def outcome(directory):
    prefixes = {path.stem: path.with_suffix("") for path in directory.glob("model.ckpt-*.index")}
    for name in ("best", "final"):
        (export,) = versions(directory / "export" / name)
        prefixes[name] = f"{export}/variables/variables"
    weights = {name: tf.train.load_variable(str(prefix), "w") for name, prefix in prefixes.items()}
    # Each job signs the list of checkpoints with a random id.
    listed = re.sub(r"# writer \w+\n", "", (directory / "checkpoint").read_text())
    return weights, listing(directory), listed


@pytest.mark.slow
@pytest.mark.no_estimator
def test_a_kill_at_any_file_operation_changes_nothing(tmp_path, monkeypatch):
    """A copy of the directory is what a kill at that moment leaves, with no clean-up at all."""
    live, snapshots = tmp_path / "live", {}
    live.mkdir()

    def copying(operation):
        def copy_and_operate(*args, **kwargs):
            texts = [path.read_text() for path in sorted(live.glob("[cu]*")) if path.is_file()]
            evaluated = len(events.read_results(events.files_in(f"{live}/eval_held_out")))
            state = str((listing(live), re.sub(r"\d+\.\d+", "", str(texts)), evaluated))
            if state not in snapshots:
                snapshots[state] = shutil.copytree(live, tmp_path / str(len(snapshots)))
            return operation(*args, **kwargs)

        return copy_and_operate

    with monkeypatch.context() as patched:
        for owner, name in FILE_OPERATIONS:
            patched.setattr(owner, name, copying(getattr(owner, name)))
        run_job(live)
    expected = outcome(live)
    assert expected[0]["best"] == pytest.approx(programs.descend(BATCHES[:2]))
    assert expected[0]["final"] == pytest.approx(programs.descend(BATCHES[:3]))
    assert len(snapshots) > 40
    for state, directory in snapshots.items():
        run_job(directory)
        assert outcome(directory) == expected, state


@pytest.mark.parametrize("exports_before", [1, 2])
def test_an_export_that_was_missed_is_made_by_the_rerun(tmp_path, exports_before):
    calls = iter(range(exports_before))

    def failing_receiver():
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return programs.line_receiver()

    with pytest.raises(KeyboardInterrupt):
        run_job(tmp_path, failing_receiver)
    (tmp_path / "model.ckpt-3_temp").mkdir()
    run_job(tmp_path)
    weights, names, _ = outcome(tmp_path)
    assert weights["best"] == pytest.approx(programs.descend(BATCHES[:2]))
    assert weights["final"] == pytest.approx(programs.descend(BATCHES[:3]))
    assert [name for name in names if "temp" in name or "unfinished" in name] == []


def test_a_rerun_does_not_take_an_older_jobs_export_for_its_own(tmp_path):
    def failing_receiver():
        raise KeyboardInterrupt

    def job(receiver, input_fn):
        eval_spec = eh.EvalSpec(input_fn, 1, exporters=eh.FinalExporter("final", receiver))
        estimator = eh.Estimator(line_model, tmp_path)
        return eh.train_and_evaluate(estimator, eh.TrainSpec(input_fn, 2), eval_spec)[1][0]

    job(programs.line_receiver, changing_input)
    for file in [tmp_path / "checkpoint", *tmp_path.glob("model*")]:
        file.unlink()
    with pytest.raises(KeyboardInterrupt):
        job(failing_receiver, line_input())
    export = job(programs.line_receiver, line_input())
    assert programs.serve(export, x=[[1.0]])["y"] == pytest.approx(line_weight(2))


def test_a_job_that_is_killed_as_it_stops_early_trains_no_further(tmp_path):
    class Failing(v1.train.SessionRunHook):
        def begin(self):
            if (tmp_path / "model.ckpt-2.index").exists():
                raise KeyboardInterrupt

    def job(hooks):
        estimator = eh.Estimator(line_model, tmp_path, eh.RunConfig(save_checkpoints_steps=1))
        limit = programs.line_loss(1.5)
        stop = eh.early_stopping.stop_if_lower_hook(estimator, "loss", limit, run_every_secs=0)
        eval_spec = eh.EvalSpec(line_input(), 1, hooks=hooks, throttle_secs=0)
        return eh.train_and_evaluate(estimator, eh.TrainSpec(line_input(), 9, [stop]), eval_spec)

    with pytest.raises(KeyboardInterrupt):
        job([Failing()])
    assert job([])[0]["global_step"] == 2


class Terminate(v1.train.SessionRunHook):
    def after_run(self, run_context, run_values):
        if run_context.session.run(v1.train.get_global_step()) == 3:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("own_saver", [False, True])
def test_sigterm_saves_before_it_reaches_the_programs_handler(tmp_path, own_saver):
    estimator = eh.Estimator(line_model, tmp_path)
    hooks = [Terminate(), *[v1.train.CheckpointSaverHook(str(tmp_path), 600)] * own_saver]

    def handler(number, frame):
        sys.exit(int(estimator.get_variable_value("global_step")))

    earlier = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(SystemExit, match="3"):
            estimator.train(line_input(9), hooks)
    finally:
        assert signal.signal(signal.SIGTERM, earlier) is handler


@pytest.mark.slow
def test_sigterm_still_ends_the_process_with_no_final_export(tmp_path):
    program = (
        "import sys; from tests.runner.test_interruptions import *;"
        "final = eh.FinalExporter('final', programs.line_receiver);"
        "specs = [eh.TrainSpec(line_input(), 9, [Terminate()])];"
        "specs += [eh.EvalSpec(line_input(), 1, exporters=final)];"
        "eh.train_and_evaluate(eh.Estimator(line_model, sys.argv[1]), *specs)"
    )
    ended = subprocess.run([sys.executable, "-c", program, tmp_path], env=child_environment())
    assert ended.returncode == -signal.SIGTERM
    expected = {"global_step": 3, "w": pytest.approx(line_weight(3))}
    assert programs.variables(eh.Estimator(line_model, tmp_path)) == expected
    assert not (tmp_path / "export").exists()


def rows_seen(directory, input_fn, steps, library=eh, hook=eh.CheckpointInputPipelineHook):
    seen = []

    def model_fn(features, labels, mode):
        spec = line_model(features, labels, mode)
        return spec._replace(training_hooks=[programs.Record(features["x"][0, 0], seen)])

    config = library.RunConfig(str(directory), tf_random_seed=1, save_checkpoints_steps=2)
    estimator = library.Estimator(model_fn, config=config)
    estimator.train(input_fn, [hook(estimator)], max_steps=steps)
    return seen


def shuffled():
    x = tf.range(7.0)[:, None]
    return (
        tf.data.Dataset.from_tensor_slices(({"x": x}, x)).shuffle(4).repeat().batch(1).prefetch(3)
    )


X = np.arange(9, dtype=np.float32)[:, None]
IN_MEMORY = eh.runner.inputs.numpy_input_fn({"x": X}, X, 1, None, False)


@pytest.mark.parametrize("input_fn", [shuffled, IN_MEMORY])
def test_the_input_goes_on_from_the_checkpoint_that_is_restored(tmp_path, input_fn):
    expected = rows_seen(tmp_path / "whole", input_fn, 9)
    assert len(set(expected)) >= 7
    assert rows_seen(tmp_path, input_fn, 3) + rows_seen(tmp_path, input_fn, 5) == expected[:5]
    (tmp_path / "model.ckpt-5.index").write_bytes(b"")
    assert rows_seen(tmp_path, input_fn, 9) == expected[3:]


def test_a_position_in_another_input_is_refused_with_the_remedy(tmp_path):
    rows_seen(tmp_path, shuffled, 1)
    with pytest.raises(ValueError, match=r"delete the files input\.ckpt-\*"):
        rows_seen(tmp_path, changing_input, 2)


def test_a_damaged_position_starts_the_input_anew_with_a_warning(tmp_path):
    rows_seen(tmp_path, changing_input, 1)
    next(tmp_path.glob("input.ckpt-1.data*")).write_bytes(b"cut")
    with pytest.warns(RuntimeWarning, match="starts anew"):
        assert rows_seen(tmp_path, changing_input, 2) == BATCHES[0]


def test_a_generator_is_refused_by_name(tmp_path):
    def input_fn():
        spec = changing_input().element_spec
        return tf.data.Dataset.from_generator(
            lambda: [({"x": [[1.0]]}, [[1.0]])] * 999, output_signature=spec
        )

    with pytest.raises(ValueError, match=r"from a generator cannot, got: .*Generator"):
        rows_seen(tmp_path, input_fn, 1)


@pytest.mark.estimator
def test_the_position_that_tf_estimator_saved_is_resumed(tmp_path):
    theirs = tf.estimator, tf.data.experimental.CheckpointInputPipelineHook
    seen = rows_seen(tmp_path, changing_input, 3, *theirs) + rows_seen(tmp_path, changing_input, 8)
    assert seen == [x for (x,) in BATCHES]
