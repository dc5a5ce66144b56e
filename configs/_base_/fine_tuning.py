# What PixArt's and Sana's published settings share. Point data.root at your images.
_base_ = ["runtime.py"]

data = dict(type="ImageFolder", root="data/images")

auto_lr = dict(rule="sqrt", base_batch_size=256)
lr_schedule = "constant"
mixed_precision = "fp16"
grad_checkpointing = True
class_dropout_prob = 0.1
num_epochs = 100
num_workers = 4
save_model_steps = 500
max_keep_ckpts = 3
