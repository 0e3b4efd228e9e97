# Trains LoRA adapters on ShareGPT records in the least memory, with the frozen weights in 4 bits.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}
  quantize: nf4
data: {path: data/sharegpt.jsonl}
train: {epochs: 3, micro_batch: 1}
memory: {recompute: true}
export: {dtype: bfloat16}
output: runs/sharegpt-qlora
