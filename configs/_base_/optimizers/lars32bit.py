# LARS under bitsandbytes' name for 32-bit momentum.
optimizer = dict(type="LARS32bit", lr=0.1, momentum=0.9, max_unorm=0.02)
