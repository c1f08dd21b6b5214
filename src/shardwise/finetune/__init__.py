"""Fine-tuning a Hugging Face causal language model on texts, pairs and conversations."""
