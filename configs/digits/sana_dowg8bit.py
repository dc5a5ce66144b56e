_base_ = ["../_base_/digits.py", "../_base_/models/sana_tiny.py", "../_base_/optimizers/dowg8bit.py"]

lr_schedule_args = dict(num_warmup_steps=0)  # its steps start tiny by themselves
