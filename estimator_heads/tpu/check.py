"""`check_tpu`, and the report that it gives."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from estimator_heads import validation
from estimator_heads.model_fn import ModelFn
from estimator_heads.runner.inputs import InputFn
from estimator_heads.specs.modes import ModeKeys, check_mode
from estimator_heads.tpu import compiler
from estimator_heads.tpu.graph import build_a_shard, build_tpu_graph
from estimator_heads.tpu.lint import faults
from estimator_heads.tpu.shard import ProgramError, Shard

_LONGEST_ERROR = 1000  # The compiler goes on to list every buffer.
_REMEDIES = {
    "build-error": "Fix the error. Inputs must be dense numbers of a fixed shape: batch with "
    "drop_remainder=True, and turn words into ids in the input_fn.",
    "strings": "A TPU has no strings. Do this in the input_fn, for labels with head.encode_labels.",
    "lookup-table": "A TPU has no tables. Look the values up in the input_fn.",
    "float64": "A TPU has no float64. Compute in float32 or bfloat16.",
    "summary": "A TPU writes no summaries. Use a host_call, such as a head's summary_dir= makes.",
    "no-xla-kernel": "XLA cannot compile this op. Move it to the input_fn or a host function.",
    "variable-in-loop": "Make variables with get_variable or a layer, and metrics in eval_metrics.",
    "outfeed-dtype": "Send the host only float32, bfloat16, integers and booleans.",
    "outfeed-shape": "Give predictions and host tensors a fixed shape, by padding if need be.",
    "host-reads-tpu": "A host function uses a device tensor. Pass it in (fn, tensors) instead.",
    "no-gradient-sync": "Each shard would train its own model. Pass optimizer= to a head, or "
    "wrap a v1 optimizer in CrossShardOptimizer.",
    "step-not-advanced": "The global step never moves. Pass it to minimize or apply_gradients.",
    "nothing-trained": "The train_op updates no trainable variable. Pass optimizer= to a head: "
    "what a Keras optimizer returns does not train.",
    "compile-error": "Change what the compiler names. Every shape must be known when it compiles.",
    "out-of-memory": "Use a smaller batch or model, bfloat16, more cores or a larger chip.",
}


@dataclasses.dataclass(frozen=True)
class Finding:
    """Something that would fail on a TPU.

    Attributes:
        kind: Such as `strings` or `no-gradient-sync`.
        where: The op's name and type, or the error that stopped the build.
        remedy: What to do.
    """

    kind: str
    where: str
    remedy: str


class Report(dict[str, list[Finding]]):
    """The findings of each mode. Print it to read them.

    Attributes:
        chip: What the steps were compiled for, if they were.
        peak_bytes: For each mode that compiled, the memory that one core needs.
    """

    chip: str | None = None
    peak_bytes: Mapping[str, int] = {}

    @property
    def ok(self) -> bool:
        """Whether no mode has a finding."""
        return not any(self.values())

    def __str__(self) -> str:
        lines = []
        for mode, findings in self.items():
            noun = "finding" if len(findings) == 1 else "findings"
            lines.append(f"{mode}: {len(findings) or 'no'} {noun}")
            if self.chip and mode in self.peak_bytes:
                lines.append(f"  memory: {_of_the_chip(self.peak_bytes[mode], self.chip)}")
            for finding in findings:
                lines += [f"  {finding.kind}: {finding.where}", f"    {finding.remedy}"]
        return "\n".join(lines)


def check_tpu(
    model_fn: ModelFn,
    input_fn: InputFn,
    *,
    modes: Sequence[str] = (ModeKeys.TRAIN, ModeKeys.EVAL, ModeKeys.PREDICT),
    params: Mapping[str, Any] | None = None,
    cores: int = 2,
    batch_size: int = 8,
    control_flow_v2: bool = True,
    compile_for: str | None = None,
) -> Report:
    """Builds the graphs of `TPUEstimator(use_tpu=True)` and reports what a TPU would reject.

    They are TensorFlow's own on 2.15, and ours after it. It opens no session and no connection.
    Nothing is run, so a clean report is not a proof.

    Args:
        model_fn: As for a `TPUEstimator`.
        input_fn: Takes `params`, and gives batches of its `batch_size`.
        modes: The modes whose graphs to check.
        params: For `model_fn` and `input_fn`.
        cores: How many cores the TPU has, from 2 to 8.
        batch_size: The rows of all cores together. It must be a multiple of `cores`.
        control_flow_v2: Whether to build loops and branches as TensorFlow 2 does. Pass `False` for
            a program that turns that off.
        compile_for: `"v5e"` or `"v6e"`, to also compile each mode that has no other finding, and
            report its memory. Without the compiler, the error says how to get it.

    Returns:
        A dict from each mode to its findings, with an `ok` property.

    Example:
        `report = check_tpu(model_fn, input_fn); assert report.ok, report`
    """
    if compile_for is not None:
        validation.choice("check_tpu", "compile_for", compile_for, list(compiler.MEMORY))
        compiler.compiler_python()
    if not 2 <= cores <= 8 or batch_size % cores:
        raise ValueError(
            f"check_tpu: cores must be from 2 to 8 and divide batch_size {batch_size}, got {cores}."
        )
    job: dict[str, Any] = {
        "params": params,
        "cores": cores,
        "batch_size": batch_size,
        "control_flow_v2": control_flow_v2,
    }
    report, level = Report(), tf.get_logger().level
    tf.get_logger().setLevel(logging.CRITICAL)  # TPUEstimator logs what the report will say.
    try:
        for mode in modes:
            check_mode("check_tpu", mode)
            report[mode] = _findings(
                functools.partial(build_tpu_graph, model_fn, input_fn, **job), mode
            )
        if compile_for is not None:
            _compile(
                functools.partial(build_a_shard, model_fn, input_fn, **job), compile_for, report
            )
    finally:
        tf.get_logger().setLevel(level)
    return report


def _finding(kind: str, where: str) -> Finding:
    return Finding(kind, where, _REMEDIES[kind])


def _findings(build_graph: Callable[[str], tf.Graph], mode: str) -> list[Finding]:
    try:
        graph = build_graph(mode)
    except ProgramError as error:
        return [Finding(error.kind, error.problem, error.remedy)]
    except Exception as error:  # Whatever stops the build would stop a real job too.
        return [_finding("build-error", f"{type(error).__name__}: {error}")]
    found = [
        _finding(kind, "train_op" if op is None else f"{op.name} ({op.type})")
        for kind, op in faults(graph, training=mode == ModeKeys.TRAIN)
    ]
    return list(dict.fromkeys(found))


def _compile(build_shard: Callable[[str], Shard], chip: str, report: Report) -> None:
    """Adds what the compiler says of each mode that has no finding yet."""
    programs = {}
    for mode in (mode for mode, findings in report.items() if not findings):
        try:
            shard = build_shard(mode)
            if (size := compiler.variable_bytes(shard)) > compiler.MEMORY[chip]:
                where = f"the variables alone take {_of_the_chip(size, chip)}"
                report[mode].append(_finding("out-of-memory", where))
            else:
                programs[mode] = compiler.lowered_shard(shard)
        except (ValueError, tf.errors.OpError) as error:
            report[mode].append(_finding("compile-error", str(error)[:_LONGEST_ERROR]))
    outcomes = compiler.compile_for(chip, programs) if programs else {}
    report.chip = chip
    report.peak_bytes = {mode: each.peak for mode, each in outcomes.items() if not each.error}
    for mode, outcome in outcomes.items():
        if outcome.error:
            kind = "out-of-memory" if "RESOURCE_EXHAUSTED" in outcome.error else "compile-error"
            report[mode].append(_finding(kind, outcome.error[:_LONGEST_ERROR]))
        elif outcome.peak > compiler.MEMORY[chip]:
            where = f"a step takes {_of_the_chip(outcome.peak, chip)}"
            report[mode].append(_finding("out-of-memory", where))


def _of_the_chip(size: int, chip: str) -> str:
    return f"{size / 2**30:.3g} GiB of a {chip}'s {compiler.MEMORY[chip] >> 30} GiB"
