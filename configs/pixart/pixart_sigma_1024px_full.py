_base_ = ["../_base_/single_card.py", "../_base_/models/pixart_xl2.py"]

load_from = "PixArt-alpha/PixArt-Sigma-XL-2-1024-MS"
model = dict(sample_size=128, use_additional_conditions=False)
mixed_precision = "fp16"  # as it was trained; its loss scaling rules out step_in_backward

optimizer = dict(type="CautiousCAME", lr=1e-5)
gradient_clip = 1.0
max_keep_ckpts = 4
