# A trial that needs no network: a built-in encoder-decoder learns from scratch to reverse digits.
model: tiny-seq2seq
from_scratch: true
tp: 2
precision: float32

# podtune finetune --config tiny-seq2seq
data: reversal.csv  # Random strings of 3 to 8 digits. The path is relative to this file.
output: runs/tiny-seq2seq
sequence_length: 32
batch_size: 8
steps: 600
warmup_steps: 40
learning_rate: 3e-3

# podtune generate --config tiny-seq2seq --model runs/tiny-seq2seq/model --prompt 31415926
max_new_tokens: 16
