# torch's AdamW, the yardstick.
optimizer = dict(type="AdamW", lr=1e-4, weight_decay=0.0)
