"""Loads a SavedModel on a one-device machine, and holds it to TensorFlow Serving's rules."""

import contextlib
import os

import tensorflow as tf

v1 = tf.compat.v1


class Served:
    def __init__(self, session, signatures):
        self._session, self.signatures = session, signatures

    def method(self, name="serving_default"):
        """`classify`, `regress` or `predict`."""
        return self.signatures[name].method_name.removeprefix("tensorflow/serving/")

    def call(self, name, feeds):
        """Feeds the signature's inputs by key; a signature of one input takes any one value."""
        signature = self.signatures[name]
        if len(feeds) == len(signature.inputs) == 1:
            feeds = dict(zip(signature.inputs, feeds.values(), strict=True))
        return self._session.run(
            {key: info.name for key, info in signature.outputs.items()},
            {info.name: feeds[key] for key, info in signature.inputs.items()},
        )

    def check(self, feeds):
        """Calls every signature as Serving would. Returns the outputs by signature name."""
        assert "serving_default" in self.signatures
        rows = len(next(iter(feeds.values())))
        results = {name: self.call(name, feeds) for name in self.signatures}
        for name, outputs in results.items():
            signature, method = self.signatures[name], self.method(name)
            assert method in ("classify", "regress", "predict")
            assert all(len(output) == rows for output in outputs.values())
            if method == "predict":
                continue
            assert list(signature.inputs) == ["inputs"]
            assert signature.inputs["inputs"].dtype == tf.string.as_datatype_enum
            if method == "regress":
                assert list(outputs) == ["outputs"]
                assert outputs["outputs"].dtype == "float32"
                assert outputs["outputs"].shape in [(rows,), (rows, 1)]
            else:
                dtypes = {"scores": "float32", "classes": "object"}
                assert all(output.dtype == dtypes[key] for key, output in outputs.items())
                (shape,) = {output.shape for output in outputs.values()}
                assert len(shape) == 2
        return results


@contextlib.contextmanager
def served(directory):
    config = v1.ConfigProto(device_count={"CPU": 1}, allow_soft_placement=False)
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        model = v1.saved_model.load(session, ["serve"], os.fsdecode(directory))
        # Not a signature: where `tf.saved_model.save` names the op that the loader runs first.
        model.signature_def.pop("__saved_model_init_op", None)
        yield Served(session, model.signature_def)


def examples(**columns):
    """Serialized Examples, from float arrays with a row for each."""

    def example(row):
        message = tf.train.Example()
        for key, values in zip(columns, row, strict=True):
            message.features.feature[key].float_list.value.extend(values.ravel())
        return message.SerializeToString()

    return [example(row) for row in zip(*columns.values(), strict=True)]
