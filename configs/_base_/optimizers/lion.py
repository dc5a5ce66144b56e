# Lion: the sign of a momentum.
optimizer = dict(type="Lion", lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0)
