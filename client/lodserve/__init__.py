from lodserve_proto.errors import *
from lodserve_proto.tensor import Tensor
