_base_ = [
    "../_base_/fine_tuning.py",
    "../_base_/models/pixart_xl2.py",
    "../_base_/optimizers/came_trailing.py",
]

# PixArt-Σ publishes its VAE and text encoder apart from the transformer. docs/fine-tuning.md shows how to
# save them together as this folder.
load_from = "./pipelines/pixart_sigma_256px"
model = dict(sample_size=32)

optimizer = dict(lr=2e-5)
train_batch_size = 64
lr_schedule_args = dict(num_warmup_steps=1000)
gradient_clip = 0.01
