# The run behind the checkpoints of format version 1 in this folder.
data = dict(type="Digits")
model = dict(
    type="SanaTransformer2DModel",
    num_layers=1,
    num_attention_heads=1,
    attention_head_dim=8,
    num_cross_attention_heads=1,
    cross_attention_head_dim=8,
    cross_attention_dim=8,
    caption_channels=10,
    in_channels=1,
    out_channels=1,
    sample_size=8,
    patch_size=2,
)
optimizer = dict(type="CAME8BitWrapper", lr=1e-3, min_8bit_size=100, constructor="ParamwiseConstructor")
train_batch_size = 8
max_steps = 6
save_model_steps = 3
ema_rate = 0.9
