"""Model families, and Hugging Face folders in and out."""
