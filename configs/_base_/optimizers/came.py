# CAME with Sana's factoring. It needs a warm-up.
optimizer = dict(type="CAMEWrapper", lr=1e-4, betas=(0.9, 0.999, 0.9999), weight_decay=0.0)
