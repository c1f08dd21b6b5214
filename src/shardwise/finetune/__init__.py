"""Fine-tuning a Hugging Face causal language model on text."""
