"""The run folder and its checkpoints, whose formats every later release must be able to read."""
