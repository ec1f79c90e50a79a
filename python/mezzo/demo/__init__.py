"""`python -m mezzo.demo`: a small GPT in fp32, under torch.autocast and under mezzo.

A program, not an interface: its modules may change.
"""
