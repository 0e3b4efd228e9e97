# Pretrains with Muon. Only the model's config and tokenizer are read.
model: {name: HuggingFaceTB/SmolLM2-135M, init: random}
data: {path: data/handbook.txt, seq_len: 128}
train: {steps: 10, global_batch: 2}
optimizer:
  name: muon
  lr: 1e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1
  warmup: 0.1
  schedule: wsd
output: runs/from-scratch
