"""Dense layers, from wide tokens to wide tokens."""
