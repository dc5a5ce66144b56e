# CAME with came-pytorch's and PixArt's factoring. It needs a warm-up.
optimizer = dict(type="CAME", lr=2e-5, betas=(0.9, 0.999, 0.9999), weight_decay=0.0)
