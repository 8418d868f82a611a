"""Text generation on a held KV cache: prefill, decode, sampling and beam search."""
