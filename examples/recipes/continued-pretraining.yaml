# Goes on pretraining a base model on plain text, all of which is learnt.
model: {name: HuggingFaceTB/SmolLM2-135M}
data: {path: data/handbook.txt, seq_len: 128}
train: {epochs: 4, global_batch: 2}
optimizer: {warmup: 0.1, schedule: cosine, min_lr: 1e-5}
output: runs/continued-pretraining
