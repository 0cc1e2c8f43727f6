"""Quantisation to FP8 and the microscaled formats, and back."""
