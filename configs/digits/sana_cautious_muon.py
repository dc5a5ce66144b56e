_base_ = ["../_base_/digits.py", "../_base_/models/sana_tiny.py", "../_base_/optimizers/cautious_muon.py"]

optimizer = dict(lr=3e-3, min_8bit_size=1024)
