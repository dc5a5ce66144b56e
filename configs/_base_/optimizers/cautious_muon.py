# Muon inside the blocks and AdamW around them, both cautious and in 8 bits. It takes AdamW's lr.
optimizer = dict(type="CautiousMuon", lr=1e-4, weight_decay=0.0)
