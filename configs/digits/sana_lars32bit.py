_base_ = ["../_base_/digits.py", "../_base_/models/sana_tiny.py", "../_base_/optimizers/lars32bit.py"]

optimizer = dict(lr=0.3)
