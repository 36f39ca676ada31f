"""Under `torch.compile`, fuses a product with the elementwise ops around it, which Inductor cannot.

The substitutes put the ops of `ops.py` into a graph. Once Inductor has decomposed the rest, `rewrite.py`
follows each product's result through the ops that use it, and hands those to the product as a *formula*.
"""
