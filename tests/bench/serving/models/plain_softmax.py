import numpy as np


def softmax(x):
    out = x - x.max(-1, keepdims=True)
    np.exp(out, out=out)
    out *= 1 / out.sum(-1, keepdims=True)
    return out
