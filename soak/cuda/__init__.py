"""The series of programs that run on a CUDA device."""
