"""What a Python task imports to learn who it is, and to reach the other ranks of its job."""
