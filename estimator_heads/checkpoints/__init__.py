"""One policy for the runner's checkpoints and the plain loop's.

- `series`: which checkpoints a directory has, whatever became of its `checkpoint` file.
- `integrity` and `finding`: which of them are whole.
- `matching`: whether one fits a model.
- `weights`: which of its variables are the model's weights.
- `finite`: what may be saved.
- `rotation`: what is deleted, in an order that a kill cannot spoil.
"""
