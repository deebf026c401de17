"""All that Rust says to the oracle. `src/references/oracle/messages.rs` has the same names, and each one's answer."""

from dataclasses import dataclass

import msgspec
import torch
from torch import Tensor

from .limits import ChoiceLimits, Limits
from .request import Request
from .roundings import Roundings
from .tensors import HeldTensor


class Message(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    pass


@dataclass
class Source:
    folder: str
    # What the weights are stored in.
    dtype: torch.dtype
    trust_remote_code: bool


@dataclass
class Passes:
    """Which passes run besides the truth and the baseline."""

    chained: bool = False
    chained_truth: bool = False
    unquantised: bool = False
    # Whether those three run only as far as a stage whose totals are asked for.
    on_demand: bool = False
    # Whether the chained passes may use fused attention, since they gate nothing.
    fused: bool = False
    # Whether one f32 run is all that there is, as both the truth and the baseline.
    fast_path: bool = False


# To the root.


class Start(Message):
    threads: int
    # Whether later runs of this process may reuse what earlier ones have computed.
    keeps_products: bool = False


class UseDevice(Message):
    name: str


class JoinCluster(Message):
    address: str
    threads: int


class LeaveCluster(Message):
    pass


class LoadFamily(Message):
    name: str
    source: Source
    max_patches: int | None


class LoadModel(Message):
    source: Source


class LoadModule(Message):
    file: str
    function: str


# To a family's model; the first two go to any model.


class Origin(Message):
    pass


class Edges(Message):
    pass


class Notes(Message):
    pass


class PlanRequest(Message):
    request: Request


class OpenRequest(Message):
    request: Request
    dtype: torch.dtype
    passes: Passes


# To any other model.


class LayOver(Message):
    name: str
    weight: HeldTensor


class Parameters(Message):
    shapes: list[tuple[str, list[int] | None]]


class Inputs(Message):
    request: Request


class PlanSuite(Message):
    most_tokens: int
    request: Request | None


class EndRun(Message):
    """Answers whether the model is as it was loaded, and so can serve another run."""


class ReuseSurveys(Message):
    is_on: bool


class SuiteInputs(Message):
    index: int


class CaptureCase(Message):
    index: int
    dtype: torch.dtype


class Capture(Message):
    request: Request
    dtype: torch.dtype
    new_tokens: int


class PairByValue(Message):
    tensors: list[tuple[str, HeldTensor]]
    request: Request | None
    dtype: torch.dtype


class ReadTrace(Message):
    tensors: list[tuple[str, HeldTensor]]
    trusted: list[str]
    last_rows: list[str]
    request: Request | None
    dtype: torch.dtype
    is_dtype_stated: bool
    module_dtypes: list[tuple[str, torch.dtype]]
    cache_dtype: torch.dtype | None
    roundings: Roundings


# To a trace.


class Survey(Message):
    pass


class OpenTrace(Message):
    passes: Passes


# To a session.


class Advance(Message):
    pass


class AskTotals(Message):
    pass


class ChooseAs(Message):
    port: Tensor
    limits: ChoiceLimits


class Supply(Message):
    port: Tensor


class Token(Message):
    token: int


class InF32(Message):
    pass


class Inquire(Message):
    port: HeldTensor


class Close(Message):
    pass


# To an inquiry.


class AskOutline(Message):
    pass


class Search(Message):
    seconds: float
    limits: Limits


class Evaluate(Message):
    index: int


class Conclude(Message):
    passing: list[int]
    too_noisy: list[int]


class AskShares(Message):
    limits: Limits
    modules: list[str]


class BaselineUnder(Message):
    module_dtypes: list[tuple[str, torch.dtype]]
    cache_dtype: torch.dtype | None
    roundings: Roundings


class Materials(Message):
    pass


class Parts(Message):
    pass
