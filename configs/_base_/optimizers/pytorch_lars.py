# LARS under bitsandbytes' name for its plain torch version.
optimizer = dict(type="PytorchLARS", lr=0.1, momentum=0.9, max_unorm=0.02)
