"""The CausalGym benchmark (Arora, Jurafsky and Potts 2024)."""
