# For long runs at a large batch. To start from scratch, save a new transformer with save_pretrained, and
# name its folder in load_transformer_from.
_base_ = [
    "../_base_/fine_tuning.py",
    "../_base_/models/pixart_xl2.py",
    "../_base_/optimizers/cautious_muon.py",
]

load_from = "PixArt-alpha/PixArt-Sigma-XL-2-1024-MS"
model = dict(sample_size=128, use_additional_conditions=False)

optimizer = dict(lr=2e-5)
train_batch_size = 16
lr_schedule_args = dict(num_warmup_steps=1000)
gradient_clip = 0.01
