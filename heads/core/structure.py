"""What the library asks a head about itself, so that it never has to test the head's type."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

from estimator_heads.heads.core import checks, weights
from estimator_heads.type_aliases import Variable

if TYPE_CHECKING:
    from estimator_heads.heads.core.base import Head


class HeadStructure:
    """The part of `Head` that only the library calls.

    The defaults describe a head of one output, of which nothing else is known.
    """

    _has_several_outputs = False
    """Whether logits and labels come by the names of heads inside this one."""

    _reads_keras_mask = False
    """Whether the head leaves out the rows that a Keras mask on its logits hides."""

    _reads_step_mask = False
    """Whether the head leaves out padded steps by itself, given `weights.STEP_MASK`."""

    _keys_of_logits: tuple[str, ...] = ("logits",)
    """The keys of those predictions that are the logits, if they are there."""

    _takes_label_sets = False
    """Whether a sparse label holds a set for each row, and so must not be made dense."""

    _trains_without_metrics = False
    """Whether the metrics cost so much more than a training step that only evaluation has them."""

    @property
    def _variables(self) -> tuple[Variable, ...]:
        """The variables that the head was given, and that are trained along with the model's."""
        return ()

    @property
    def _owner(self) -> str:
        """How error messages name this head."""
        return checks.owner(type(self), cast("Head", self).name)

    def _key(self, key: str) -> str:
        """The key of a metric or summary of this head."""
        name = cast("Head", self).name
        return key if name is None else f"{key}/{name}"

    @property
    def _is_known_to_add_penalties(self) -> bool:
        """Whether `losses` is sure to include its `regularization_losses`."""
        return False

    @property
    def _head_only_features(self) -> tuple[str, ...]:
        """The weights, masks and row ids among `required_features`, which a model seldom reads."""
        key = weights.column_key(getattr(self, "weight_column", None))
        return (key,) if isinstance(key, str) else ()

    @property
    def _label_column_names(self) -> tuple[str, ...] | None:
        """The names by which columns of labels are matched, where the head has such names."""
        return None

    @property
    def _logit_column_names(self) -> tuple[str, ...] | None:
        """The same for columns of logits."""
        return None

    @property
    def _weight_column_names(self) -> tuple[str, ...] | None:
        """The same for columns of weights."""
        return None

    @property
    def _output_heads(self) -> tuple["Head", ...]:
        """The heads of one output each that do this head's work."""
        return (cast("Head", self),)

    def _with_each_head(self, replace: Callable[["Head"], "Head"]) -> "Head":
        """This head, with `replace(head)` in the place of the head of each output."""
        return replace(cast("Head", self))

    def _for_comparing(self, unit: str | None, row_number: str) -> "Head":
        """This head with no calibration, and with intervals by `unit`, its own or `row_number`."""
        raise TypeError(f"compare: head must be made of SingleHeads, got {self._owner}.")

    def _logits_among(self, predictions: object) -> Any:
        """The logits from which a head like this has made its predictions."""
        found = predictions if isinstance(predictions, Mapping) else {"predictions": predictions}
        for key in self._keys_of_logits:
            if key in found:
                return found[key]
        raise ValueError(
            f"compare: a model must predict {' or '.join(map(repr, self._keys_of_logits))} for "
            f"{self._owner}, got {list(found)}."
        )

    def _map_by_output(self, convert: Callable[["Head", Any], Any], value: Any) -> Any:
        """Labels, logits or weights, with `convert(head, part)` for the part of each output."""
        return convert(cast("Head", self), value)
