# Trains LoRA adapters on Alpaca records, which are read as chats.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, dropout: 0.05}
data: {path: data/alpaca.json, eval_fraction: 0.1}
train: {epochs: 3}
optimizer: {warmup: 0.1, schedule: linear}
output: runs/alpaca-lora
