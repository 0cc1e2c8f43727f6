"""Formats, operands, checks, problems and configurations. All of it is plain data."""
