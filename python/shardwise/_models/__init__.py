"""What a model is made of, and its way from Hugging Face's files and back."""
