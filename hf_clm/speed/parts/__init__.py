"""The parts of the tuned path, one to a file. Each is tried in this order, and may build on those before it."""

from .clipping import ClippingInStep
from .compilation import Compilation
from .cpu_resources import CpuResources
from .cuda_graphs import CudaGraphs
from .document_mask import DocumentMask
from .few_shapes import FewShapes
from .flex_attention import FlexAttention
from .fp8 import Fp8
from .fused_lora import FusedLora
from .head_in_chunks import HeadInChunks
from .head_in_tiles import HeadInTiles
from .head_kernel import HeadKernel
from .no_mask import NoMask
from .one_by_one import OneByOne
from .onednn import OneDnn
from .pass_size import PassSize
from .unpadded_layers import UnpaddedLayers

# These change how the process runs, and not what it computes.
PROCESS = (CpuResources(),)
# These change the arithmetic of a pass, and are checked against the model.
EAGER = (
    HeadInChunks(),
    HeadKernel(),
    OneDnn(),
    HeadInTiles(),
    NoMask(),
    FlexAttention(),
    OneByOne(),
    UnpaddedLayers(),
    DocumentMask(),
    FewShapes(),
    FusedLora(),
)
# These arrange a training step.
STEP = (PassSize(), ClippingInStep(), Fp8())
# These are checked at the shape that the step was given.
COMPILED = (Compilation(), CudaGraphs())
