"""Whole models.

family.py, families.py    the tables that say how a config becomes sublayers
decoder.py                the sublayers of one rank, and their engine
model.py                  the class that users see; *_methods.py do its work
heads.py                  the heads: causal_lm.py and sequence_classifier.py
loading.py, export.py     weights in and out
adapters/, files/         LoRA, and Hugging Face folders
"""
