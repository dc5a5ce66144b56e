# SGD whose update is capped at max_unorm times the weight's norm.
optimizer = dict(type="LARS", lr=0.1, momentum=0.9, max_unorm=0.02)
