# CAME with Sana's factoring and 8-bit momentum. It needs a warm-up.
optimizer = dict(type="CAME8BitWrapper", lr=1e-4, betas=(0.9, 0.999, 0.9999), weight_decay=0.0)
