"""Hugging Face folders: finding them, reading and writing their files, and replacing them safely."""
