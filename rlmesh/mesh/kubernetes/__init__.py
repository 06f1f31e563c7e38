"""Get a run's hosts from Kubernetes, as the pods of a MonarchMesh."""
