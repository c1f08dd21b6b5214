"""Accelerate, the Trainer of transformers, and Lightning. Each module needs its library, so none is imported here."""
