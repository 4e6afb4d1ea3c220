//! Whether the tensors that a rule reads fit the call.

use crate::{
    AttentionError,
    rule::{Axis, Capture, Program},
};
use burn::{backend::TensorMetadata, tensor::DType};
use burn_flash_attention_kernels::{Arrangement, Bias};
use cubecl::ir::{ElemType, FloatKind};

pub(crate) fn float_type(dtype: DType) -> ElemType {
    ElemType::Float(match dtype {
        DType::BF16 => FloatKind::BF16,
        DType::F16 => FloatKind::F16,
        DType::F64 => FloatKind::F64,
        _ => FloatKind::F32,
    })
}

/// The tensor that has an element for each of the scores of so many queries and keys, if the score rule reads one.
pub(super) fn bias(program: &Program, arrangement: Arrangement, lengths: [usize; 2]) -> Option<Bias> {
    let tensor = &program.captures[program.rule.pairwise_load()?.0].tensor;
    let (shape, dtype) = (tensor.shape(), float_type(tensor.dtype()));
    (arrangement == Arrangement::Dense && shape[2..] == lengths).then_some(Bias { dtype, is_shared: shape[0] == 1 })
}

/// `sizes` is `[heads, queries, keys]`. Only the device may know the number of `sequences`. The tensors of a shard
/// are those of its whole sequence.
pub(crate) fn check_captures(
    program: &Program,
    arrangement: Arrangement,
    sequences: Option<usize>,
    sizes: [usize; 3],
    is_shard: bool,
) -> Result<(), AttentionError> {
    program.captures.iter().try_for_each(|capture| check_capture(capture, arrangement, sequences, sizes, is_shard))
}

/// In a cache or a shard, a tensor may cover more queries, keys or tokens than the call reaches, but not fewer.
pub(super) fn check_coverage(
    program: &Program,
    [queries, keys, tokens]: [Option<usize>; 3],
) -> Result<(), AttentionError> {
    for capture in &program.captures {
        let shape = capture.tensor.shape();
        for (kind, &found) in capture.axes.iter().zip(shape.iter()) {
            let (axis, needed) = match kind {
                Axis::Queries if found != 1 => ("queries", queries),
                Axis::QueryBlocks(size) if found != 1 => {
                    ("blocks of queries", queries.map(|count| count.div_ceil(*size)))
                }
                Axis::Keys if found != 1 => ("keys", keys),
                Axis::Tokens => ("keys", tokens),
                _ => continue,
            };
            if let Some(needed) = needed.filter(|&needed| needed > found) {
                let (tensor, shape) = (capture.name, shape.to_vec());
                return Err(AttentionError::CaptureTooShort { tensor, shape, axis, found, needed });
            }
        }
    }
    Ok(())
}

fn check_capture(
    capture: &Capture,
    arrangement: Arrangement,
    sequences: Option<usize>,
    [heads, queries, keys]: [usize; 3],
    is_shard: bool,
) -> Result<(), AttentionError> {
    let found = capture.tensor.shape().to_vec();
    if matches!(capture.tensor.dtype(), DType::QFloat(_)) {
        return Err(AttentionError::Quantized { tensor: capture.name });
    }
    let (is_dense, is_packed) = (arrangement == Arrangement::Dense, matches!(arrangement, Arrangement::Packed(_)));
    let is_whole = is_dense && !is_shard;
    // An axis that must be as long as the longest sequence is left to `check_coverage`.
    let size = |axis: &Axis| match axis {
        Axis::Batch => sequences,
        Axis::Heads => Some(heads),
        Axis::Queries => is_whole.then_some(queries),
        Axis::QueryBlocks(size) => is_whole.then(|| queries.div_ceil(*size)),
        Axis::Any => None,
        Axis::Keys => is_whole.then_some(keys),
        Axis::Tokens => (is_whole || (is_packed && found[0] == 1)).then_some(keys),
    };
    let by_token = capture.axes.contains(&Axis::Tokens);
    let axes = || capture.axes.iter().zip(&found).map(|(axis, &found)| (*axis, found, size(axis).unwrap_or(found)));
    if !axes().all(|(axis, found, expected)| found == expected || (found == 1 && axis != Axis::Tokens)) {
        return Err(AttentionError::CaptureShape {
            tensor: capture.name,
            expected: axes().map(|(.., expected)| expected).collect(),
            found,
            broadcast: if by_token { "the batch size" } else { "a size that is to broadcast" },
        });
    }
    if by_token && is_whole && queries > keys {
        return Err(AttentionError::QueriesWithoutDocument { queries, keys });
    }
    // Tokens outside every sequence still look up a length and a sink.
    let is_read = heads > 0 && queries > 0 && (!is_dense || (keys > 0 && sequences != Some(0)));
    if is_read && found.contains(&0) {
        return Err(AttentionError::EmptyCapture { shape: found });
    }
    Ok(())
}
