# LARS with 8-bit momentum.
optimizer = dict(type="LARS8bit", lr=0.1, momentum=0.9, max_unorm=0.02)
