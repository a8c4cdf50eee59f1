"""The speed-ups, one to a file. Each is tried in this order, and may build on those before it."""

from hf_clm.speed.speed_up import SpeedUp
from hf_clm.speed.speed_ups.clipping import ClippingInStep
from hf_clm.speed.speed_ups.compilation import Compilation
from hf_clm.speed.speed_ups.cpu_resources import CpuResources
from hf_clm.speed.speed_ups.cuda_graphs import CudaGraphs
from hf_clm.speed.speed_ups.document_mask import DocumentMask
from hf_clm.speed.speed_ups.few_shapes import FewShapes
from hf_clm.speed.speed_ups.flex_attention import FlexAttention
from hf_clm.speed.speed_ups.fp8 import Fp8
from hf_clm.speed.speed_ups.fused_dora import FusedDora
from hf_clm.speed.speed_ups.fused_lora import FusedLora
from hf_clm.speed.speed_ups.head_in_chunks import HeadInChunks
from hf_clm.speed.speed_ups.head_in_tiles import HeadInTiles
from hf_clm.speed.speed_ups.head_kernel import HeadKernel
from hf_clm.speed.speed_ups.micro_batch_size import MicroBatchSize
from hf_clm.speed.speed_ups.no_mask import NoMask
from hf_clm.speed.speed_ups.one_by_one import OneByOne
from hf_clm.speed.speed_ups.onednn import OneDnn
from hf_clm.speed.speed_ups.quantized_layers import QuantizedLayers
from hf_clm.speed.speed_ups.shared_start import SharedStart
from hf_clm.speed.speed_ups.unpadded_layers import UnpaddedLayers

# These change how the process runs, and not what it computes.
PROCESS: tuple[SpeedUp, ...] = (CpuResources(),)
# These change the arithmetic of a pass, and are checked against the model.
EAGER: tuple[SpeedUp, ...] = (
    HeadInChunks(),
    HeadKernel(),
    OneDnn(),
    HeadInTiles(),
    NoMask(),
    FlexAttention(),
    OneByOne(),
    SharedStart(),
    UnpaddedLayers(),
    DocumentMask(),
    FewShapes(),
    QuantizedLayers(),
    FusedLora(),
    FusedDora(),
)
# These arrange a training step.
STEP: tuple[SpeedUp, ...] = (MicroBatchSize(), ClippingInStep(), Fp8())
# These are checked on micro-batches of the size that STEP has chosen.
COMPILED: tuple[SpeedUp, ...] = (Compilation(), CudaGraphs())
