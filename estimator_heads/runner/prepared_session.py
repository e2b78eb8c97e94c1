"""A session that remembers how to run the fetches that it has seen.

`Session.run` takes its fetches apart anew in every call. With a few hooks, that takes longer than
a small network's whole step.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import tensorflow as tf

from estimator_heads import compat
from estimator_heads.hooks import Session

_MOST_KINDS_OF_RUN = 64


class PreparedSession(Session):  # type: ignore[misc]
    """Gives the results and errors of a plain session."""

    _prepared: dict[Hashable, tuple[Callable[[], Any], list[object]]]

    @classmethod
    def converted(cls, session: Session) -> Session:
        """Changes a session in place, since TensorFlow's session creators take no class."""
        session.__class__, session._prepared = cls, {}
        return session

    def run(
        self,
        fetches: object,
        feed_dict: Mapping[object, object] | None = None,
        options: tf.compat.v1.RunOptions | None = None,
        run_metadata: tf.compat.v1.RunMetadata | None = None,
    ) -> Any:
        leaves: list[object] = []  # They are kept, so that no other object gets one of their ids.
        key = _key(fetches, leaves)
        if not leaves or feed_dict or (options is not None and options.ByteSize()):
            return super().run(fetches, feed_dict, options, run_metadata)
        if key not in self._prepared:
            if len(self._prepared) == _MOST_KINDS_OF_RUN:
                self._prepared.clear()
            self._prepared[key] = self.make_callable(fetches), leaves
        return compat.call_in_session(self, self._prepared[key][0])

    def close(self) -> None:
        self._prepared.clear()  # They refer to the session, and would keep its variables in memory.
        super().close()


def _key(fetches: object, leaves: list[object]) -> Hashable:
    """Equal for the same objects in the same nesting. Those objects are added to `leaves`."""
    if isinstance(fetches, list | tuple):
        return type(fetches), *[_key(each, leaves) for each in fetches]
    if isinstance(fetches, Mapping):
        return type(fetches), *fetches, *[_key(each, leaves) for each in fetches.values()]
    leaves.append(fetches)
    return id(fetches)
