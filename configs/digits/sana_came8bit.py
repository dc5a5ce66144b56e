_base_ = ["../_base_/digits.py", "../_base_/models/sana_tiny.py", "../_base_/optimizers/came8bit.py"]

# These matrices are smaller than the default min_8bit_size, and would stay in 32 bits.
optimizer = dict(lr=1e-3, min_8bit_size=1024)
auto_lr = dict(rule="sqrt", base_batch_size=256)
