_base_ = ["../_base_/digits.py", "../_base_/models/pixart_tiny.py", "../_base_/optimizers/came_trailing.py"]

optimizer = dict(lr=1e-3)
auto_lr = dict(rule="sqrt", base_batch_size=256)
max_steps = 1000
