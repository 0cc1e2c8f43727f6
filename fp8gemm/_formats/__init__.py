"""How values are stored in few bits: elements, scales, quantised tensors and recipes."""
