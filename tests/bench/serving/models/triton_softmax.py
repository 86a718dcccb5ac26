import triton_python_backend_utils as triton
from plain_softmax import softmax


class TritonPythonModel:
    def execute(self, requests):
        inputs = (triton.get_input_tensor_by_name(request, "X").as_numpy() for request in requests)
        return [triton.InferenceResponse([triton.Tensor("Out", softmax(x))]) for x in inputs]
