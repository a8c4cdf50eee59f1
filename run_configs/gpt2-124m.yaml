# GPT-2 124M from scratch, on 10B tokens in steps of half a million.
run_name: gpt2-124m
model_type: gpt2
config_overrides: {resid_pdrop: 0, embd_pdrop: 0, attn_pdrop: 0}
tokenizer_name: openai-community/gpt2
train_file: data/train
validation_file: data/validation
block_size: 1024
global_batch_size: 512
max_tokens: 10e9
learning_rate: 6e-4
weight_decay: 0.1
eval_steps: 1000
