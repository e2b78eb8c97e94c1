"""Lists new checkpoints and deletes old ones, so that a kill at any moment loses nothing."""

import math
import os
import re
import time

import tensorflow as tf

from estimator_heads import files
from estimator_heads.checkpoints import integrity
from estimator_heads.checkpoints.series import Series, files_of


class Rotation:
    """Keeps the newest checkpoints of a series. Making one finishes what a kill has interrupted.

    Args:
        series: Only one process may write to it.
        restored: The checkpoint that training goes on from, if any.
        keep: How many to keep. `None` or 0 keeps all.
        keep_every_hours: One older checkpoint stays, unlisted, for each such period.
    """

    def __init__(
        self,
        series: Series,
        restored: str | None,
        keep: int | None,
        keep_every_hours: float | None = None,
    ) -> None:
        self._series, self._keep = series, keep or math.inf
        self._period_secs = 3600 * (keep_every_hours or math.inf)
        self._next_time_to_keep = time.time() + self._period_secs
        listed = series.listed()
        # If the list is lost, the oldest may be those that were to stay for good.
        paths = listed + series.unlisted(listed)[-int(keep or 0) :]
        if restored is not None:
            # Any that were passed over are damaged, and are the first to go.
            place = paths.index(restored) if restored in paths else -1
            paths = [*paths[place + 1 :], *paths[: max(place, 0)], restored]
        self._paths = paths
        self._remove_scraps()
        if (half_deleted := series.being_deleted()) is not None:
            self._delete(half_deleted)
        if restored is not None and paths != listed:
            tf.get_logger().warning("Mending the list of checkpoints in %s.", series.directory)
            self._list(may_delete=restored not in listed)

    def add(self, checkpoint: str) -> None:
        """Makes a checkpoint that has just been written the latest."""
        integrity.note_as_whole(checkpoint)
        self._paths = [*(path for path in self._paths if path != checkpoint), checkpoint]
        self._list(may_delete=True)

    def _list(self, may_delete: bool) -> None:
        oldest = self._paths.pop(0) if may_delete and len(self._paths) > self._keep else None
        if oldest is None or not self._series.holds(oldest) or self._stays_for_good(oldest):
            self._series.write_state(self._paths)
        else:
            self._series.write_state(self._paths, deleting=oldest)
            self._delete(oldest)

    def _stays_for_good(self, checkpoint: str) -> bool:
        times = [tf.io.gfile.stat(path).mtime_nsec / 1e9 for path in files_of(checkpoint)[:1]]
        if stays := any(each > self._next_time_to_keep for each in times):
            self._next_time_to_keep += self._period_secs
        return stays

    def _delete(self, checkpoint: str) -> None:
        for path in files_of(checkpoint) if checkpoint not in self._paths else ():
            tf.io.gfile.remove(path)
        self._series.write_state(self._paths)

    def _remove_scraps(self) -> None:
        """Deletes the temporary files of saves that never ended."""
        directory = self._series.directory
        basename, state_file = map(re.escape, (self._series.basename, self._series.state_file))
        scraps = rf"{basename}-\d+(_temp\w*|\.\S+\.(tmp|tempstate)\w+)|{state_file}\.tmp\w*"
        for name in filter(re.compile(scraps).fullmatch, files.names_in(directory)):
            files.remove_tree(os.path.join(directory, name))
