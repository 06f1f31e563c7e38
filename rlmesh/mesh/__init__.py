"""The Monarch layer: hosts, processes, the actor of each role, and the handles that call them."""
