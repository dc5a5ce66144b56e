# DoWG with 8-bit state.
optimizer = dict(type="DoWG8bit", lr=1.0, r_epsilon=1e-5, clip=0.5)
