# DoWG finds its own step size, which lr multiplies.
optimizer = dict(type="DoWG", lr=1.0, r_epsilon=5e-7, clip=0.5)
