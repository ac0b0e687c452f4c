"""What TensorFlow's op types mean, in the recording's framework-neutral words."""

import re

from opscope.recording.vocabulary import Kind

_MEMBERS = {
    Kind.INPUT: """Placeholder _Arg IteratorGetNext IteratorGetNextSync QueueDequeue QueueDequeueMany Restore
        ParseExample ParseSingleExample ParseTensor DecodeCSV DecodeRaw""",
    Kind.EMPTY: "Empty",
    Kind.FILL: "Const HostConst _EagerConst Fill ZerosLike OnesLike",
    Kind.VIEW: """Identity IdentityN RefIdentity StopGradient PreventGradient Snapshot DeepCopy EnsureShape Reshape
        ExpandDims Squeeze ReadVariableOp Variable PlaceholderWithDefault CheckNumerics GuaranteeConst""",
    Kind.MOVE: """Transpose ConjugateTranspose BroadcastTo Tile Concat Pack Unpack Split SplitV Slice StridedSlice
        StridedSliceGrad Gather GatherNd ResourceGather ResourceGatherNd Pad MirrorPad Reverse ReverseSequence Roll
        MatrixBandPart MatrixDiag MatrixDiagPart MatrixSetDiag Diag DiagPart OneHot TensorScatterUpdate
        TensorStridedSliceUpdate ScatterNd DynamicPartition DynamicStitch ParallelDynamicStitch SpaceToBatchND
        BatchToSpaceND SpaceToDepth DepthToSpace ExtractImagePatches RaggedGather RaggedTensorToTensor SparseToDense
        RandomShuffle Assign AssignVariableOp ResourceScatterUpdate ResourceScatterNdUpdate ScatterUpdate
        ResourceStridedSliceAssign InplaceUpdate Switch RefSwitch Merge RefMerge Enter RefEnter Exit RefExit
        NextIteration If StatelessIf Case StatelessCase While StatelessWhile PartitionedCall StatefulPartitionedCall
        OptionalFromValue OptionalGetValue TensorListFromTensor TensorListSetItem TensorListGetItem TensorListStack
        TensorListPushBack TensorListPopBack TensorListConcat TensorListGather TensorListScatter TensorListSplit
        TensorArrayRead TensorArrayWrite TensorArrayGather TensorArrayScatter StackPush StackPop""",
    Kind.WHERE: "Select",
    Kind.CAST: "Cast",
    Kind.CLAMP: "Maximum Minimum ClipByValue Relu Relu6",
    Kind.ADD: "Add AddN BiasAdd AssignAdd AssignAddVariableOp",
    Kind.SUB: "Sub AssignSub AssignSubVariableOp",
    Kind.MUL: "Mul MulNoNan Square SquaredDifference",
    Kind.DIV: "Div RealDiv DivNoNan FloorDiv TruncateDiv Xdivy",
    Kind.RECIPROCAL: "Reciprocal Inv",
    Kind.REMAINDER: "Mod FloorMod TruncateMod",
    Kind.POW: "Pow",
    Kind.EXP: "Exp Expm1 Sinh Cosh",
    Kind.LOG: "Log",
    Kind.LOG1P: "Log1p",
    Kind.XLOGY: "Xlogy",
    Kind.SQRT: "Sqrt",
    Kind.RSQRT: "Rsqrt",
    Kind.ACOS: "Acos Asin",
    Kind.ACOSH: "Acosh",
    Kind.ATANH: "Atanh Erfinv",
    Kind.ATAN2: "Atan2 Angle",
    Kind.LOGIT: "Ndtri",
    Kind.GAMMA: "Lgamma Digamma Polygamma",
    Kind.MATMUL: """MatMul BatchMatMul Einsum SparseTensorDenseMatMul Conv Conv2D Conv3D DepthwiseConv2dNative
        Conv2DBackpropInput Conv2DBackpropFilter""",
    Kind.SUM: "Sum Prod Cumsum Cumprod SegmentSum UnsortedSegmentSum SparseSegmentSum BiasAddGrad",
    Kind.MEAN: "Mean AvgPool AvgPool3D SegmentMean SparseSegmentMean",
    Kind.NORM: "EuclideanNorm L2Loss",
    Kind.EXTREMUM: "Max Min MaxPool MaxPool3D SegmentMax SegmentMin UnsortedSegmentMax UnsortedSegmentMin",
    Kind.LOGSUMEXP: "CumulativeLogsumexp",
    Kind.NORMALIZE: "FusedBatchNorm LRN",
    Kind.SOFTMAX: "Softmax LogSoftmax",
    Kind.CTC: "CTCLoss",
    Kind.LOSS: "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
    Kind.LINALG: """Cholesky MatrixInverse MatrixSolve MatrixSolveLs MatrixTriangularSolve MatrixDeterminant
        LogMatrixDeterminant MatrixSquareRoot MatrixLogarithm Svd Qr Lu Eig SelfAdjointEig TridiagonalSolve""",
    Kind.CHOICE: "ArgMax ArgMin TopK Multinomial StatelessMultinomial",
    Kind.READ: "StringFormat Print WriteScalarSummary WriteHistogramSummary ScalarSummary HistogramSummary",
}
_KINDS = {op: kind for kind, members in _MEMBERS.items() for op in members.split()}


def family(op_type: str) -> str:
    """The op type without its version: `Add` for `AddV2`."""
    return re.sub(r"V\d+$", "", op_type)


def kind_of(op_type: str) -> Kind:
    return _KINDS.get(family(op_type), Kind.OTHER)
