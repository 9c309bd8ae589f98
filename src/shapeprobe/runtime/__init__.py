"""Model loading, hook points, tokenization, batching and forward passes."""
