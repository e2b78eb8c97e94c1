"""Small operations on any file system that TensorFlow knows."""

import contextlib
import os

import tensorflow as tf


def names_in(directory: str) -> list[str]:
    """The names in a directory, which need not exist."""
    try:
        names = tf.io.gfile.listdir(directory)
    except tf.errors.NotFoundError:
        return []
    return sorted(name.rstrip("/") for name in names)  # Some stores end folders with a slash.


def read_text(path: str) -> str | None:
    """The file's text, or `None` if there is no such file."""
    try:
        with tf.io.gfile.GFile(path, "rb") as file:
            return bytes(file.read()).decode(errors="replace")
    except tf.errors.NotFoundError:
        return None


def write_text(path: str, text: str) -> None:
    """Replaces a file in one step, so that a kill leaves the old text or the new."""
    tf.io.gfile.makedirs(os.path.dirname(path))
    with tf.io.gfile.GFile(f"{path}.tmp", "w") as file:
        file.write(text)
    tf.io.gfile.rename(f"{path}.tmp", path, overwrite=True)


def under(directory: str) -> list[str]:
    """The paths of the files in a directory, at any depth."""
    paths = [os.path.join(directory, name) for name in names_in(directory)]
    return [file for path in paths for file in (under(path) if _is_a_folder(path) else [path])]


def remove_tree(path: str) -> None:
    """Deletes a file, or a folder with all that it holds. It need not exist."""
    with contextlib.suppress(tf.errors.NotFoundError):
        (tf.io.gfile.rmtree if _is_a_folder(path) else tf.io.gfile.remove)(path)


def _is_a_folder(path: str) -> bool:
    # To `isdir` on `ram://`, every path that starts another is a folder.
    return bool(tf.io.gfile.stat(path).is_directory)
