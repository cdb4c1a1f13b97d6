"""Predicts whether a call of an op can give different results for the same inputs, above all on CUDA.

In comes one call with its real arguments. Out goes the row of the table of known ops (`detaudit/ops`) that it falls
under, with the reason. Read `judge.py` first. `redirect.py` stands alone: it runs a program that was written for CUDA
on the CPU, so that its calls can be judged without a GPU.
"""
