# Generation with GPT-J 6B on 4 IPUs: podtune generate --config pod4 --prompts FILE
model: EleutherAI/gpt-j-6b
shape: gpt-j-6b.json  # For `podtune plan`. In a preset, the path is relative to this file.
device: ipu_hw
ipus: 4
ipu_memory: 900  # MB on each chip
remote_memory: 16  # GB for each IPU. This is an assumption: set it to your own pod's.
precision: float16
half_partials: true
tp: 4
dp: 1

job: generate
batch_size: 12
sequence_length: 1024
