"""The arithmetic that a forward pass cannot avoid, counted from a model's shape."""

from rlmesh.models.spec import ModelSpec


def num_layer_parameters(spec: ModelSpec, num_experts: int) -> int:
    """The numbers in all layers' matrices, with so many experts of each sparse layer."""
    attention = 2 * (spec.num_heads + spec.num_kv_heads) * spec.head_dim
    sparse = spec.num_experts + 3 * num_experts * spec.moe_intermediate_size
    num_sparse = len(spec.moe_layers)
    mlps = num_sparse * sparse + (spec.num_layers - num_sparse) * 3 * spec.intermediate_size
    return (spec.num_layers * attention + mlps) * spec.hidden_size


def forward_flops(spec: ModelSpec, positions: range, num_outputs: int) -> int:
    """For one sequence's tokens at `positions`, of which `num_outputs` go through the head."""
    num_keys = len(positions) * (positions.start + positions.stop + 1) // 2
    return 2 * (
        len(positions) * num_layer_parameters(spec, spec.experts_per_token)
        + num_keys * 2 * spec.num_layers * spec.num_heads * spec.head_dim
        + num_outputs * spec.vocab_size * spec.hidden_size
    )
