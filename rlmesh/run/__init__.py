"""What a run needs besides its recipe: planning, restarts, checkpoints and resuming."""
