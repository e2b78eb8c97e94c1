"""The numbered checkpoints of a directory, and the `checkpoint` file that lists them."""

import dataclasses
import json
import os
import re

import tensorflow as tf
from google.protobuf import text_format

from estimator_heads import compat, files

_DELETING = "# Deleting "  # To TensorFlow, such a line of the state file is a comment.


@dataclasses.dataclass(frozen=True)
class Series:
    """The checkpoints `<directory>/<basename>-<number>`."""

    directory: str
    basename: str = "model.ckpt"
    state_file: str = "checkpoint"

    def path(self, number: int) -> str:
        return os.path.join(self.directory, f"{self.basename}-{number}")

    def listed(self) -> list[str]:
        """Those that the state file lists, ending with the one that it calls the latest."""
        text = files.read_text(os.path.join(self.directory, self.state_file))
        try:
            state = text_format.Parse(text or "", compat.new_checkpoint_state())
        except text_format.ParseError:
            return []
        if not state.model_checkpoint_path:
            return []
        latest = self._resolve(state.model_checkpoint_path)
        others = map(self._resolve, state.all_model_checkpoint_paths)
        return [*(path for path in others if path != latest), latest]

    def unlisted(self, listed: list[str], part: str = "index") -> list[str]:
        """Those with this kind of file that are newer than all the `listed`, oldest first.

        The state file may be lost, or a kill may have come between a save and its listing.
        """
        if listed and self._number_of(listed[-1]) < 0:  # The program names its own checkpoints.
            return []
        newest = max(map(self._number_of, listed), default=-1)
        pattern = re.compile(rf"{re.escape(self.basename)}-(\d+)\.{part}(-\d+-of-\d+)?")
        matches = filter(None, map(pattern.fullmatch, files.names_in(self.directory)))
        numbers = sorted({int(match[1]) for match in matches})
        return [self.path(number) for number in numbers if number > newest]

    def being_deleted(self) -> str | None:
        """The checkpoint that the last writer had taken off the list, and not yet deleted."""
        text = files.read_text(os.path.join(self.directory, self.state_file)) or ""
        match = re.search(rf"^{_DELETING}([^/\n]+)$", text, re.MULTILINE)
        return os.path.join(self.directory, match[1]) if match else None

    def write_state(self, paths: list[str], deleting: str | None = None) -> None:
        """Lists these checkpoints, of which the last is the latest. The directory can then move."""
        names = [os.path.basename(path) if self.holds(path) else path for path in paths]
        quoted = [json.dumps(name, ensure_ascii=False) for name in names]
        lines = [f"model_checkpoint_path: {quoted[-1]}\n"]
        lines += [f"all_model_checkpoint_paths: {name}\n" for name in quoted]
        lines += [f"{_DELETING}{os.path.basename(deleting)}\n"] if deleting else []
        files.write_text(os.path.join(self.directory, self.state_file), "".join(lines))

    def holds(self, path: str) -> bool:
        return path == os.path.join(self.directory, os.path.basename(path))

    def check_is_readable(self, owner: str, argument: str) -> None:
        """Raises for a directory in which TensorFlow would write checkpoints and not find them."""
        if re.search(r"\[" if os.sep == "\\" else r"[\[\\]", self.directory):
            raise ValueError(
                f"{owner}: {argument} must have no [ or \\, which TensorFlow takes for a pattern "
                f"when it reads a checkpoint, got {self.directory!r}."
            )

    def _number_of(self, path: str) -> int:
        match = re.fullmatch(rf"{re.escape(self.basename)}-(\d+)", os.path.basename(path))
        return int(match[1]) if match else -1

    def _resolve(self, entry: str) -> str:
        """A state file with absolute paths may have been copied here with its checkpoints."""
        here = os.path.join(self.directory, os.path.basename(entry))
        if entry != os.path.basename(entry) and tf.io.gfile.exists(f"{here}.index"):
            return here
        return entry if "://" in entry else os.path.join(self.directory, entry)


def files_of(checkpoint: str) -> list[str]:
    """The index, graph and data files of a checkpoint, with the index first."""
    directory, name = os.path.split(checkpoint)
    pattern = re.compile(rf"{re.escape(name)}\.(index|meta|data-\d+-of-\d+)")
    names = filter(pattern.fullmatch, files.names_in(directory or "."))
    paths = [os.path.join(directory, each) for each in names]
    return sorted(paths, key=lambda path: not path.endswith(".index"))
