"""The ops over a vocabulary: from logits, or from hidden states and a head."""
