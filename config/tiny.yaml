# A trial that needs no network: a built-in GPT-J with random weights memorises a few capitals.
model: tiny
tp: 2
precision: float32

# podtune finetune --config tiny
data: tiny.jsonl  # Model-written. In a preset, the path is relative to this file.
output: runs/tiny
sequence_length: 128
batch_size: 2
steps: 100
warmup_steps: 5
learning_rate: 1e-2

# podtune generate --config tiny --model runs/tiny/model --prompt 'Capital of Peru:'
max_new_tokens: 24
