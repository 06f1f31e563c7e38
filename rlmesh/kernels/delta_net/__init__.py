"""Gated DeltaNet: a short convolution, the gated delta rule, and a gated norm.

Prefill, decoding and training all run the rule token by token, in the same kernel, so their bits
agree and a state is valid after any position. Only the backward pass uses the rule's chunked form.

T is packed tokens. There are HK key heads of size K and HV value heads of size V, and each key head
serves G = HV / HK consecutive value heads. The convolution has W taps, and C channels: q, k and v.
"""
