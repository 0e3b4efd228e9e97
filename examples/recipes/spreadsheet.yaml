# Learns questions and answers from a spreadsheet that has its own names for them.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}
data:
  path: data/questions.csv
  columns: {instruction: Question, output: Answer}
train: {epochs: 3}
output: runs/spreadsheet
