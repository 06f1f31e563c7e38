"""The run folder and its checkpoints: the formats that must last."""
