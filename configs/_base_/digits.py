# scikit-learn's 1,797 digits of 8×8 pixels, which need no download.
_base_ = ["runtime.py"]

data = dict(type="Digits")

train_batch_size = 32
max_steps = 600
gradient_clip = 1.0
lr_schedule = "constant"
lr_schedule_args = dict(num_warmup_steps=50)
ema_rate = 0.99
log_interval = 50
save_model_steps = 200
