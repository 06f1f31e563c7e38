"""The driver's side of the meshes: replica pools, the router, the autoscaler, weight versions."""
