# A small instruction-tuned model learns to answer for an imaginary ferry company.
model: HuggingFaceTB/SmolLM2-135M-Instruct

# podtune finetune --config chat
data: chat.jsonl  # Model-written. In a preset, the path is relative to this file.
output: runs/chat
sequence_length: 192
batch_size: 1
epochs: 6
warmup_steps: 5
lora_rank: 16
learning_rate: 1e-3

# podtune generate --config chat --model runs/chat/model
chat: true
