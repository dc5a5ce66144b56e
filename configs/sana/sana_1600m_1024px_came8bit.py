_base_ = ["../_base_/fine_tuning.py", "../_base_/models/sana_1600m.py", "../_base_/optimizers/came8bit.py"]

load_from = "Efficient-Large-Model/Sana_1600M_1024px_diffusers"
model = dict(sample_size=32)

optimizer = dict(lr=1e-4)
train_batch_size = 64
lr_schedule_args = dict(num_warmup_steps=2000)
gradient_clip = 0.1
