"""The launcher "slurm": workers on the nodes of the driver's own job, or of one that it submits."""
