def scale(x, gain, sign, shifts, bias):
    return (gain if sign == "plus" else -gain) * x.data + sum(shifts) + bias, x
