"""Low-rank adapters (LoRA), and the format in which PEFT stores them."""
