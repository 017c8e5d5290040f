# The task of Graphcore's published GPT-J run, from MNLI's own JSON Lines:
#   podtune finetune --config mnli --data multinli_1.0_train.jsonl --output run
#   podtune evaluate --config mnli --model run/model --data multinli_1.0_dev_mismatched.jsonl
model: EleutherAI/gpt-j-6b
shape: gpt-j-6b.json  # For `podtune plan`. In a preset, the path is relative to this file.

prompt_format: 'mnli hypothesis: {sentence2} premise: {sentence1} target:'
# The label and then the end of the text, so that exact_match is the accuracy of greedy decoding.
completion_format: ' {gold_label}'
append_eos: true
skip_rows: gold_label=-  # The pairs on which MNLI's annotators did not agree.

max_new_tokens: 16
