//! What can be wrong with a call.

use crate::{Engine, SequenceId};
use burn::tensor::DType;

/// Why a call was refused. Nothing has been launched.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // each message says what its fields are
pub enum AttentionError {
    /// Two of q, k and v disagree about an axis.
    #[error(
        "the {axis} of {between} differ: q is {q:?}, k is {k:?} and v is {v:?}; pass q as [B, Hq, Sq, D], k as [B, Hkv, Sk, D] and v as [B, Hkv, Sk, Dv]"
    )]
    #[non_exhaustive]
    ShapeMismatch { axis: &'static str, between: &'static str, q: Vec<usize>, k: Vec<usize>, v: Vec<usize> },

    /// Two of the packed q, k and v disagree about an axis.
    #[error(
        "the {axis} of {between} differ: q is {q:?}, k is {k:?} and v is {v:?}; pass q as [Tq, Hq, D], k as [Tk, Hkv, D] and v as [Tk, Hkv, Dv]"
    )]
    #[non_exhaustive]
    PackedShapeMismatch { axis: &'static str, between: &'static str, q: Vec<usize>, k: Vec<usize>, v: Vec<usize> },

    /// Two of q and the cached k and v disagree about an axis.
    #[error(
        "the {axis} of {between} differ: q is {q:?}, k is {k:?} and v is {v:?}; pass q as [tokens, Hq, D], k as [N, Hkv, S, D] and v as [N, Hkv, S, Dv], for N sequences or pages of S keys"
    )]
    #[non_exhaustive]
    CachedShapeMismatch { axis: &'static str, between: &'static str, q: Vec<usize>, k: Vec<usize>, v: Vec<usize> },

    /// A pack describes q and k alike, but they have different numbers of tokens.
    #[error(
        "q has {queries} tokens and k has {keys}, but one packing describes both; give each its offsets with `Packing::cross`"
    )]
    #[non_exhaustive]
    TokenCount { queries: usize, keys: usize },

    /// Offsets, lengths, position ids or a block table have the wrong number of entries.
    #[error("{tensor} number {found}; pass {expected}")]
    #[non_exhaustive]
    SequenceCount { tensor: &'static str, found: usize, expected: String },

    /// The queries of a cached call cannot be shared out equally.
    #[error(
        "{tokens} queries do not divide among {sequences} sequences; say where each one's are with `query_offsets`"
    )]
    #[non_exhaustive]
    UnevenQueries { tokens: usize, sequences: usize },

    /// The queries of a cached call are not those of its step.
    #[error("q has {found} tokens, but its step takes {expected}; pass a query for each token that was reserved")]
    #[non_exhaustive]
    StepTokens { found: usize, expected: usize },

    /// Keys were taken from a step, and one of its sequences has since been freed.
    #[error("{sequence} has been freed, so its pages may be another's; take the keys of a new or refilled step")]
    #[non_exhaustive]
    FreedSequence { sequence: SequenceId },

    /// One of a step's sequences has since dropped tokens or pages.
    #[error(
        "{sequence} has been truncated or has given up a page since this step was reserved; use a new or refilled step"
    )]
    #[non_exhaustive]
    OutdatedStep { sequence: SequenceId },

    /// A mask could see keys that a cache's window does not keep.
    #[error(
        "the cache keeps a window of {window} keys, and the mask has no band within it; join `Mask::last_keys({window})` to it with `&`, and leave out `causal_top_left`"
    )]
    #[non_exhaustive]
    MaskBeyondWindow { window: usize },

    /// [`query_offsets`](crate::CachedKeys::query_offsets) met the keys of a cache with a window.
    #[error("a cache with a window keeps only the keys of its step's own queries; leave out `query_offsets`")]
    #[non_exhaustive]
    OtherQueriesInWindow,

    /// A step's new keys are not in the cache.
    #[error("the step has not written layer {layer}, whose pages still hold other keys; call `Step::write` first")]
    #[non_exhaustive]
    UnwrittenLayer { layer: usize },

    /// Earlier tokens of a sequence were reserved, and never written.
    #[error(
        "{sequence} has earlier tokens that no step has written to layer {layer}; write every step that you reserve, or free the sequence"
    )]
    #[non_exhaustive]
    UnwrittenTokens { sequence: SequenceId, layer: usize },

    /// A step's keys were given tensors that its block table does not describe.
    #[error(
        "k is {shape:?}, but the step's block table is for at least {pages} pages of {page_size} keys; pass pools of the cache's shape"
    )]
    #[non_exhaustive]
    StepPool { shape: Vec<usize>, pages: usize, page_size: usize },

    /// The tensor of a built-in mask, or the bias, ends before a sequence does.
    #[error(
        "{tensor} has shape {shape:?}, which covers {found} {axis}, but a sequence has {needed}; pass one that covers the longest"
    )]
    #[non_exhaustive]
    CaptureTooShort { tensor: &'static str, shape: Vec<usize>, axis: &'static str, found: usize, needed: usize },

    /// Pages have a size that the kernels cannot index.
    #[error(
        "a page holds {size} keys; pass pages as [pages, Hkv, size, D], with a size that is a power of two from {least} on"
    )]
    #[non_exhaustive]
    PageSize { size: usize, least: usize },

    /// A tensor of a cached call would need a gradient.
    #[error(
        "{tensor} is tracked by autodiff, but a cache has no gradient; run the model's `valid()`, or train with `forward_packed`"
    )]
    #[non_exhaustive]
    GradientThroughCache { tensor: &'static str },

    /// `validate` found a wrong offset, length, position id or page number.
    #[error("{tensor} holds {value} at {index:?}, {fault}")]
    #[non_exhaustive]
    WrongIndex { tensor: &'static str, index: Vec<usize>, value: i128, fault: String },

    /// A tensor's memory cannot be written in place.
    #[error("the tensor cannot be overwritten: {reason}")]
    #[non_exhaustive]
    CannotOverwrite { reason: String },

    /// The query heads cannot be shared out among the key heads.
    #[error(
        "{query_heads} query heads are not a multiple of {key_heads} key heads; give k and v a number of heads that divides {query_heads}"
    )]
    #[non_exhaustive]
    HeadCount { query_heads: usize, key_heads: usize },

    /// A head has no channels.
    #[error("the head size of {tensor} is 0; give it at least one channel")]
    #[non_exhaustive]
    EmptyHead { tensor: &'static str },

    /// [`CachedKeys::value_size`](crate::CachedKeys::value_size) does not fit v.
    #[error("the `value_size` is {size}, and v has {channels} channels; pass 1 to {channels}")]
    #[non_exhaustive]
    ValueSize { size: usize, channels: usize },

    /// The tensors or the settings of a [`Rotary`](crate::Rotary) do not fit each other.
    #[error("rotary positions: {reason}")]
    #[non_exhaustive]
    Rotary { reason: String },

    /// An axis is longer than the kernels can index.
    #[error("the {axis} is {size}, above the limit of {limit}; split the call")]
    #[non_exhaustive]
    TooLarge { axis: &'static str, size: usize, limit: usize },

    /// q, k and v have different element types.
    #[error("q is {q:?}, k is {k:?} and v is {v:?}; `cast` them to one float type")]
    #[non_exhaustive]
    DtypeMismatch { q: DType, k: DType, v: DType },

    /// A tensor is quantized.
    #[error("{tensor} is quantized; `dequantize` it first")]
    #[non_exhaustive]
    Quantized { tensor: &'static str },

    /// A tensor is on another device than the call.
    #[error("{tensor} is on {found}, but the call is on {expected}; move it with `to_device`")]
    #[non_exhaustive]
    DeviceMismatch { tensor: &'static str, found: String, expected: String },

    /// Some tensors use gradient checkpointing and others do not.
    #[error("{tensor} and {other} differ in gradient checkpointing; create them on devices with the same setting")]
    #[non_exhaustive]
    CheckpointingMismatch { tensor: &'static str, other: &'static str },

    /// The scale is infinite or NaN in the type that the kernels compute in.
    #[error("the scale {scale:?} is not a finite {dtype:?}; pass a finite one, or none for 1/sqrt(D)")]
    #[non_exhaustive]
    NonFiniteScale { scale: f64, dtype: DType },

    /// The softcap is not a positive, finite number.
    #[error("the softcap is {cap:?}; pass a positive number that is finite in f32, or leave the softcap out")]
    #[non_exhaustive]
    InvalidSoftcap { cap: f64 },

    /// The blocks of a mask are empty.
    #[error("the blocks of `Mask::blocks` have a size of 0; pass the queries and keys that one block holds")]
    #[non_exhaustive]
    EmptyBlocks {},

    /// The dropout is no probability.
    #[error("the dropout is {probability:?}; pass a probability from 0 to 1")]
    #[non_exhaustive]
    InvalidDropout { probability: f64 },

    /// The gradient of a captured tensor cannot be made bit-equal from run to run.
    #[error(
        "the gradient of {tensor}, of shape {shape:?}, cannot be deterministic: {reason}; `detach` the tensor, give it an element for each score, or turn `deterministic` off"
    )]
    #[non_exhaustive]
    NotDeterministic { tensor: &'static str, shape: Vec<usize>, reason: String },

    /// No kernel fits in so little shared memory.
    #[error("the shared memory limit is {limit} bytes; pass {least} or more")]
    #[non_exhaustive]
    SharedMemoryLimit { limit: usize, least: usize },

    /// The forced engine cannot take the call.
    #[error("the {engine} engine cannot run this call: {reason}; leave out `engine` to let another take it")]
    #[non_exhaustive]
    EngineUnfit { engine: Engine, reason: String },

    /// The call cannot run at [`Precision::Fp8`](crate::Precision::Fp8).
    #[error("`Precision::Fp8` cannot run this call: {reason}; pass another precision, such as `Precision::Bf16`")]
    #[non_exhaustive]
    Fp8Unfit { reason: String },

    /// Nothing is known of how another backend's ops round.
    #[error("`batch_invariant` needs the kernels of a CubeCL device, such as `Device::cuda` or `Device::cpu`")]
    #[non_exhaustive]
    NotBatchInvariant {},

    /// The device is CubeCL's, but this crate was built without its kernels.
    #[error("{device} is a CubeCL device; turn on the `cuda`, `cpu` or `cubecl` feature of burn-flash-attention")]
    #[non_exhaustive]
    FeatureOff { device: String },

    /// The device has no type, instruction or room that the call needs.
    #[error("{device} lacks {what}")]
    #[non_exhaustive]
    DeviceLacks { device: String, what: String },

    /// The machine lacks NVRTC or a recent driver, or a variable of the environment is wrong.
    #[error("the CUDA kernels cannot be compiled: {reason}")]
    #[non_exhaustive]
    CudaSetup { reason: String },

    /// The tensor of a built-in mask or score, the bias or the sinks do not fit the call.
    #[error("{tensor} has shape {found:?}, but this call needs {expected:?}; only {broadcast} may be 1 instead")]
    #[non_exhaustive]
    CaptureShape { tensor: &'static str, found: Vec<usize>, expected: Vec<usize>, broadcast: &'static str },

    /// [`Mask::documents`](crate::Mask::documents) met queries that have no id.
    #[error(
        "`Mask::documents` takes the queries to be the last keys, but there are {queries} queries and {keys} keys; compare two tensors of ids in `Mask::keep`"
    )]
    #[non_exhaustive]
    QueriesWithoutDocument { queries: usize, keys: usize },

    /// A rule reads a tensor that has no elements.
    #[error(
        "a rule reads a tensor of shape {shape:?}, which has no element to clamp an index to; give it at least one"
    )]
    #[non_exhaustive]
    EmptyCapture { shape: Vec<usize> },

    /// A rule indexes a tensor with the wrong number of indices.
    #[error("a rule reads a tensor of shape {shape:?} with {indices} indices; pass {} to `at`, one for each axis", shape.len())]
    #[non_exhaustive]
    IndexCount { shape: Vec<usize>, indices: usize },

    /// The rules of a call capture too many tensors.
    #[error(
        "the mask, scores, bias and sinks capture {count} tensors, above the limit of {limit}; reuse one `lookup` for each tensor, or stack tensors into one"
    )]
    #[non_exhaustive]
    TooManyCaptures { count: usize, limit: usize },

    /// The rules of a call are too long.
    #[error(
        "the rules hold {count} {what}, above the limit of {limit}; compute a table beforehand and read it with `lookup`"
    )]
    #[non_exhaustive]
    RuleTooLarge { what: &'static str, count: usize, limit: usize },

    /// [`position_offsets`](crate::Attention::position_offsets) met a pack or a cache.
    #[error("`position_offsets` is set, but each sequence of a pack or a cache has positions of its own; leave it out")]
    #[non_exhaustive]
    OffsetsOutsideBatch,

    /// [`weights_for`](crate::Attention::weights_for) was asked for a row that q lacks.
    #[error("the weights of query {query} are asked for, but q has {count} queries; count them from 0")]
    #[non_exhaustive]
    NoSuchQuery { query: usize, count: usize },

    /// [`backward_shard`](crate::Attention::backward_shard) met something that only autodiff can differentiate.
    #[error(
        "`backward_shard` has no gradient for {what}; leave it out or `detach` it, or let autodiff go through `forward_with_lse` and `merge`"
    )]
    #[non_exhaustive]
    NeedsGraph { what: &'static str },

    /// A result that [`backward_shard`](crate::Attention::backward_shard) is given is not that of its queries.
    #[error("{tensor} has shape {found:?}; pass the {expected:?} that belongs to these queries")]
    #[non_exhaustive]
    MergedShape { tensor: &'static str, found: Vec<usize>, expected: Vec<usize> },

    /// A [`sum`](crate::sum) starts another.
    #[error(
        "a rule has a `sum` inside a `sum`; compute the inner one first, or use one sum whose index counts the pairs"
    )]
    #[non_exhaustive]
    NestedSum,

    /// An integer in a rule does not fit in `i32`.
    #[error("the integer {value} in a rule does not fit in i32; clamp it first")]
    #[non_exhaustive]
    IntegerOutOfRange { value: i128 },

    /// A rule uses a scalar that was computed elsewhere.
    #[error(
        "a rule uses a scalar that was computed outside its closure; compute it inside, or pass a plain number through `param`"
    )]
    #[non_exhaustive]
    ForeignScalar,
}
