"""Typed, immutable descriptions of steps: what each draws, and what that does. None knows a class of MONAI."""
