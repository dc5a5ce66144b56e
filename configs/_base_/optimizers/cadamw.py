# Sign descent with fp16 momentum.
optimizer = dict(type="CAdamW", lr=5e-6, beta=0.965, weight_decay=3e-2)
