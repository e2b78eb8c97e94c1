"""Runs a step that TensorFlow has lowered to StableHLO, on any of JAX's devices.

Nothing here imports TensorFlow, and only `step` can be imported without JAX.

    program = Program(Module(step), jax.devices(), most_steps=100).compile()
    program.write(dict(enumerate(variables)))
    outcome = program.finish(program.start(program.send(batches, steps=100)))
    trained = program.read(range(len(variables)))
"""
