"""Process groups, collectives and sharded tensors. Nothing here depends on a particular model."""
