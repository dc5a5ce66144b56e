# For long runs at a large batch. To start from scratch, save a new transformer with save_pretrained, and
# name its folder in load_transformer_from.
_base_ = [
    "../_base_/fine_tuning.py",
    "../_base_/models/sana_600m.py",
    "../_base_/optimizers/cautious_muon.py",
]

load_from = "Efficient-Large-Model/Sana_600M_512px_diffusers"
model = dict(sample_size=16)

optimizer = dict(lr=1e-4)
train_batch_size = 128
lr_schedule_args = dict(num_warmup_steps=2000)
gradient_clip = 0.1
