# LoRA on a chat model, trained on the assistant's answers alone. The rows may be Alpaca's, ShareGPT's or messages.
run_name: smollm2-answers-lora
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
train_file: data/chats.jsonl
validation_split_percentage: 5
assistant_only_loss: true
block_size: 1024
too_long: truncate
lora_r: 16
global_batch_size: 16
learning_rate: 2e-4
num_train_epochs: 2
