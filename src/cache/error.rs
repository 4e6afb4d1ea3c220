//! What a cache can refuse.

use super::SequenceId;
use crate::AttentionError;

/// Why a [`KvCache`](super::KvCache) or a [`Step`](super::Step) refused. The cache is as it was.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // each message says what its fields are
pub enum CacheError {
    /// Too few pages are free.
    #[error("this needs {needed} more pages and {free} are free; free a sequence, or make a larger cache")]
    #[non_exhaustive]
    OutOfPages { needed: usize, free: usize },

    /// A sequence would outgrow its row of the block table.
    #[error("{sequence} would have {length} tokens, above the cache's `max_length` of {limit}")]
    #[non_exhaustive]
    TooLong { sequence: SequenceId, length: usize, limit: usize },

    /// A sequence is not in this cache.
    #[error("{sequence} has been freed, or belongs to another cache")]
    #[non_exhaustive]
    UnknownSequence { sequence: SequenceId },

    /// A sequence stands twice in one batch.
    #[error("{sequence} stands twice in the batch; give it all its tokens at once")]
    #[non_exhaustive]
    RepeatedSequence { sequence: SequenceId },

    /// A prefix is longer than its sequence.
    #[error("{sequence} has {length} tokens, so it has no prefix of {prefix}")]
    #[non_exhaustive]
    PrefixTooLong { sequence: SequenceId, length: usize, prefix: usize },

    /// A prefix needs keys that the cache's window has given up.
    #[error(
        "{sequence} cannot go back to {prefix} tokens, since its window has kept only what {shortest} or more need; raise the cache's `window_slack`"
    )]
    #[non_exhaustive]
    BeyondWindow { sequence: SequenceId, prefix: usize, shortest: usize },

    /// The nodes of a branch are out of order or out of range.
    #[error(
        "the nodes are {nodes:?}, and {sequence} has {drafts} tokens after the prefix; pass rising rows below that"
    )]
    #[non_exhaustive]
    InvalidBranch { sequence: SequenceId, drafts: usize, nodes: Vec<usize> },

    /// A batch does not fit in the tensors of a step.
    #[error("the batch has {found} {what} and the step has room for {room}; `reserve` a new step")]
    #[non_exhaustive]
    StepTooSmall { what: &'static str, found: usize, room: usize },

    /// A closure that is being captured would change a sequence that outlives it.
    #[error(
        "{sequence} cannot change while a graph is being captured, since no replay would repeat that; `reserve` before the capture, and `reserve_into` between the replays"
    )]
    #[non_exhaustive]
    ChangedInCapture { sequence: SequenceId },

    /// A step was made by another cache.
    #[error("the step belongs to another cache")]
    #[non_exhaustive]
    ForeignStep,

    /// A layer's number is too large.
    #[error("there is no layer {layer} in a cache of {layers}")]
    #[non_exhaustive]
    NoSuchLayer { layer: usize, layers: usize },

    /// New keys or values do not fit the step or the cache.
    #[error("{tensor} is {found}, but this step takes {expected}, as [tokens, heads, head size]")]
    #[non_exhaustive]
    TensorMismatch { tensor: &'static str, found: String, expected: String },

    /// A setting of the cache is zero or too large, or its type is not a float.
    #[error("the cache's `{setting}` is {value}; pass {expected}")]
    #[non_exhaustive]
    InvalidSetting { setting: &'static str, value: String, expected: &'static str },

    /// A page size, a size or a device that no call would take either.
    #[error(transparent)]
    Attention(#[from] AttentionError),
}
