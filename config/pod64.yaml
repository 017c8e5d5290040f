# Fine-tuning GPT-J 6B on 64 IPUs: podtune finetune --config pod64 --data FILE --output FOLDER
model: EleutherAI/gpt-j-6b
shape: gpt-j-6b.json  # For `podtune plan`. In a preset, the path is relative to this file.
device: ipu_hw
ipus: 64
ipu_memory: 900  # MB on each chip
remote_memory: 16  # GB for each IPU. This is an assumption: set it to your own pod's.
precision: float16
half_partials: true
tp: 16
dp: 4

sequence_length: 1024
batch_size: 128
micro_batch_size: 1
micro_batches_per_pass: 32
recompute: true
attention_serialisation: 2

steps: 500
learning_rate: 5e-6
warmup_steps: 3
schedule: constant
weight_decay: 0
dropout: 0
max_grad_norm: 1
adam_epsilon: 1e-6
