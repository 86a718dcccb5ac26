"""The rows of the kernel table. Every module here is found by itself, and has a `rows()`:

    def rows():
        x = data.normal(100, 1000)
        yield Row(
            "log_softmax", "100x1000", {"X": x}, {"axis": -1},
            peers=[
                *peers.onnx("LogSoftmax", x, axis=-1),
                peers.paddle(lambda paddle, X: paddle._C_ops.log_softmax(X, -1)),
            ],
            copy=True,
        )

A peer answers with our outputs, in their order; it may leave out the last ones. Where its layout
differs, give it a `tidy` function, which is not timed. Of two peers in a column the faster counts.
"""
