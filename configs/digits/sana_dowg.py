_base_ = ["../_base_/digits.py", "../_base_/models/sana_tiny.py", "../_base_/optimizers/dowg.py"]

optimizer = dict(lr=0.5, r_epsilon=1e-3)
lr_schedule_args = dict(num_warmup_steps=0)  # its steps start small by themselves
