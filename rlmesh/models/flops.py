"""Count the parameters and the forward FLOPs of a model from its sizes."""

from rlmesh.models.spec import ModelSpec


def num_layer_parameters(spec: ModelSpec, num_experts: int) -> int:
    """Count the elements of all layers' matrices, with `num_experts` experts in each MoE layer."""
    # Each of these is a number of rows of `hidden_size` elements.
    attention = 2 * (spec.num_heads + spec.num_kv_heads) * spec.head_dim
    dense_mlp = 3 * spec.intermediate_size
    router = spec.num_experts
    moe = router + 3 * num_experts * spec.moe_intermediate_size
    num_moe_layers = len(spec.moe_layers)
    num_dense_layers = spec.num_layers - num_moe_layers
    num_rows = spec.num_layers * attention + num_moe_layers * moe + num_dense_layers * dense_mlp
    return num_rows * spec.hidden_size


def forward_flops(spec: ModelSpec, positions: range, num_outputs: int) -> int:
    """Count the FLOPs of a sequence's tokens at `positions`, `num_outputs` of which get logits."""
    num_query_key_pairs = len(positions) * (positions.start + positions.stop + 1) // 2
    projections = len(positions) * num_layer_parameters(spec, spec.experts_per_token)
    attention = num_query_key_pairs * 2 * spec.num_layers * spec.num_heads * spec.head_dim
    lm_head = num_outputs * spec.vocab_size * spec.hidden_size
    return 2 * (projections + attention + lm_head)
