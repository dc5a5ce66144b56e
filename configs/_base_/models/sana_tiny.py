model = dict(
    type="SanaTransformer2DModel",
    num_layers=2,
    num_attention_heads=4,
    attention_head_dim=16,
    num_cross_attention_heads=4,
    cross_attention_head_dim=16,
    cross_attention_dim=64,
    caption_channels=16,
    in_channels=1,
    out_channels=1,
    sample_size=8,
    patch_size=2,
    interpolation_scale=1,  # turns position embeddings on
)
