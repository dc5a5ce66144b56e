model = dict(
    type="SanaTransformer2DModel",
    num_layers=28,
    num_attention_heads=36,
    attention_head_dim=32,
    num_cross_attention_heads=16,
    cross_attention_head_dim=72,
    cross_attention_dim=1152,
    caption_channels=2304,
    in_channels=32,
    out_channels=32,
    patch_size=1,
)
