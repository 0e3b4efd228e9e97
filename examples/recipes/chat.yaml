# Fine-tunes all weights on chats, and exports those that did best on a held-out tenth.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {path: data/chats.jsonl, eval_fraction: 0.1}
train: {epochs: 3, eval_every: 2}
optimizer: {warmup: 0.05, schedule: cosine}
export: {which: best, dtype: bfloat16}
output: runs/chat
