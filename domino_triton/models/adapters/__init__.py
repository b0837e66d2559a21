"""LoRA adapters on a model: peft's settings, the parameters that they add, and their files."""
