model = dict(
    type="SanaTransformer2DModel",
    num_layers=20,
    num_attention_heads=70,
    attention_head_dim=32,
    num_cross_attention_heads=20,
    cross_attention_head_dim=112,
    cross_attention_dim=2240,
    caption_channels=2304,
    in_channels=32,
    out_channels=32,
    patch_size=1,
)
