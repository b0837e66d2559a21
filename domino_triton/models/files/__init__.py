"""Hugging Face folders: finding them, reading and writing them, and replacing them safely."""
