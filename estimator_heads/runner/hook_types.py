"""Short names for the TensorFlow types that every hook and listener deals with."""

from typing import TypeAlias

import tensorflow as tf

Coordinator: TypeAlias = tf.train.Coordinator
Listener: TypeAlias = tf.compat.v1.train.CheckpointSaverListener
RunContext: TypeAlias = tf.compat.v1.train.SessionRunContext
RunValues: TypeAlias = tf.compat.v1.train.SessionRunValues
Scaffold: TypeAlias = tf.compat.v1.train.Scaffold
Session: TypeAlias = tf.compat.v1.Session
