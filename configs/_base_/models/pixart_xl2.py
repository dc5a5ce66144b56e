model = dict(
    type="PixArtTransformer2DModel",
    num_layers=28,
    num_attention_heads=16,
    attention_head_dim=72,
    cross_attention_dim=1152,
    caption_channels=4096,
    in_channels=4,
    out_channels=8,
    patch_size=2,
)
