"""compressed-tensors, which llm-compressor writes. The tensor scale divides."""

from layoutalg.checkpoints.forms import Form
from layoutalg.scheme import MXFP4, NVFP4

NAME = "compressed-tensors"

NV = Form(
    convention=NAME,
    scheme=NVFP4,
    codes="{module}{weight}_packed",
    scales="{module}{weight}_scale",
    scale_type="float8_e4m3fn",
    tensor_scale="{module}{weight}_global_scale",
    tensor_scale_shape=(1,),
    divides=True,
)
MX = Form(convention=NAME, scheme=MXFP4, codes=NV.codes, scales=NV.scales, scale_type="uint8")
FORMS = (NV, MX)
