method: {name: dpo, beta: 0.2}
model: {name: model, lora: {r: 2, target_modules: [q_proj, v_proj]}}
data: {train: prepared}
train: {global_batch_size: 2, max_steps: 3, save_steps: 1, save_total_limit: 1, learning_rate: 5e-3, adam_epsilon: 1e-4}
output_dir: run
