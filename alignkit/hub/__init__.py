"""What leaves a run: the exported model, its card, merging, and uploads to the Hugging Face Hub."""
