"""Weight synchronisation: how a version of the weights gets from the trainer to the generators."""
