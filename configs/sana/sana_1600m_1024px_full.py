_base_ = ["../_base_/single_card.py", "../_base_/models/sana_1600m.py"]

# Sana's other checkpoints were trained in fp16, and do not run in bf16.
load_from = "Efficient-Large-Model/Sana_1600M_1024px_BF16_diffusers"
model = dict(sample_size=32)
weight_dtype = "bf16"
mixed_precision = "bf16"

optimizer = dict(type="CautiousCAME", lr=1e-5)
step_in_backward = True
max_keep_ckpts = 4
