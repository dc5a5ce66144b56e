# Lion with 8-bit momentum.
optimizer = dict(type="Lion8bit", lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0)
