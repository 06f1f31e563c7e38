"""Pools of replicas, the router, the autoscaler and the versions of the weights."""
