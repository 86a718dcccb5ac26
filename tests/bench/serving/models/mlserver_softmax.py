from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse
from plain_softmax import softmax


class Softmax(MLModel):
    async def predict(self, request):
        out = softmax(NumpyCodec.decode_input(request.inputs[0]))
        outputs = [NumpyCodec.encode_output("Out", out)]
        return InferenceResponse(model_name=self.name, outputs=outputs)
