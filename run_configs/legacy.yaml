# The keys of the accelerate script. Rows hold input_ids.
model_name: distilbert/distilgpt2
data_dir: data/train
eval_data_dir: data/validation
output_dir: runs
project: language-models
run_name: legacy-batch-${batch_size}
batch_size: 4
eval_batch_size: 1
accumulate_grad_batches: 8
num_epochs: 2
learning_rate: 5e-5
logging_steps: 10
