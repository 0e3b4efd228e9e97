# Takes three rows of chats for each one of plain text, and evaluates on a file of its own.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  path:
    - {path: data/chats.jsonl, weight: 3}
    - {path: data/handbook.txt, weight: 1}
  eval_path: data/sharegpt.jsonl
train: {steps: 10, eval_every: 5}
output: runs/mixture
