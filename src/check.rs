//! From a user's call to a validated problem.

use crate::{
    Attention, AttentionError,
    dropout::Dropout,
    rule::{Axis, Builder, Capture, Expression, Program},
};
use burn::{
    backend::{DispatchDevice, TensorMetadata},
    tensor::{DType, Device, Tensor},
};
use burn_flash_attention_kernels::{
    Band, MAX_LENGTH, Problem,
    rule::{Leaf, Node},
};
use cubecl::ir::{ElemType, FloatKind};

/// A call that every backend can run.
pub(crate) struct Checked {
    pub problem: Problem,
    pub program: Program,
}

pub(crate) fn check(
    attention: &Attention,
    q: &Tensor<4>,
    k: &Tensor<4>,
    v: &Tensor<4>,
) -> Result<Checked, AttentionError> {
    check_shapes(q.dims(), k.dims(), v.dims())?;
    let dtype = check_dtypes(q.dtype(), k.dtype(), v.dtype())?;
    let ([batch, heads, queries, head_size], [_, key_heads, keys, value_size]) = (q.dims(), v.dims());
    let scale = attention.scale.unwrap_or(1.0 / (head_size as f64).sqrt());
    let real = real_dtype(q.dtype());
    if !scale.is_finite() || (real == DType::F32 && !(scale as f32).is_finite()) {
        return Err(AttentionError::NonFiniteScale { scale, dtype: real });
    }

    let device = q.device();
    let is_training = [q, k, v].into_iter().any(Tensor::is_autodiff);
    let dropout = Dropout::new(attention.dropout)?.filter(|_| is_training);
    let program = compose(attention, dropout.map(|dropout| dropout.retain(&device)))?;
    let inputs = [("q", device.clone()), ("k", k.device()), ("v", v.device())];
    let captures = program.captures.iter().map(|capture| (capture.name, Device::new(capture.tensor.device())));
    check_devices(&device, inputs.into_iter().chain(captures))?;
    check_captures(&program, [batch, heads, queries, keys])?;

    let band = attention.mask.as_ref().map_or(Band::ALL, |mask| mask.band(queries, keys));
    let problem = Problem {
        batch,
        heads,
        key_heads,
        queries,
        keys,
        head_size,
        value_size,
        dtype,
        scale,
        band,
        precision: attention.precision,
        survivor_scale: dropout.map_or(1.0, Dropout::survivor_scale),
        is_deterministic: attention.is_deterministic,
    };
    Ok(Checked { problem, program })
}

/// The type in which scores and sums are kept for tensors of type `dtype`.
pub(crate) fn real_dtype(dtype: DType) -> DType {
    if dtype == DType::F64 { dtype } else { DType::F32 }
}

fn check_shapes(q: [usize; 4], k: [usize; 4], v: [usize; 4]) -> Result<(), AttentionError> {
    let agreements = [
        ("batch sizes", "q and k", q[0] == k[0]),
        ("batch sizes", "k and v", k[0] == v[0]),
        ("head counts", "k and v", k[1] == v[1]),
        ("lengths", "k and v", k[2] == v[2]),
        ("head sizes", "q and k", q[3] == k[3]),
    ];
    if let Some(&(axis, between, _)) = agreements.iter().find(|(.., agree)| !agree) {
        return Err(AttentionError::ShapeMismatch { axis, between, q: q.into(), k: k.into(), v: v.into() });
    }
    if !q[1].is_multiple_of(k[1]) {
        return Err(AttentionError::HeadCount { query_heads: q[1], key_heads: k[1] });
    }
    if let Some((tensor, _)) = [("q and k", q[3]), ("v", v[3])].into_iter().find(|&(_, size)| size == 0) {
        return Err(AttentionError::EmptyHead { tensor });
    }
    check_sizes([q[0], q[1], q[2], k[2]])
}

pub(crate) fn check_sizes([batch, heads, queries, keys]: [usize; 4]) -> Result<(), AttentionError> {
    let sizes = [
        ("batch size times the head count", batch.saturating_mul(heads)),
        ("number of queries", queries),
        ("number of keys", keys),
    ];
    match sizes.into_iter().find(|&(_, size)| size > MAX_LENGTH) {
        Some((axis, size)) => Err(AttentionError::TooLarge { axis, size, limit: MAX_LENGTH }),
        None => Ok(()),
    }
}

fn check_dtypes(q: DType, k: DType, v: DType) -> Result<ElemType, AttentionError> {
    if let Some((tensor, _)) =
        [("q", q), ("k", k), ("v", v)].into_iter().find(|(_, dtype)| matches!(dtype, DType::QFloat(_)))
    {
        return Err(AttentionError::Quantized { tensor });
    }
    if q != k || k != v {
        return Err(AttentionError::DtypeMismatch { q, k, v });
    }
    Ok(ElemType::Float(match q {
        DType::BF16 => FloatKind::BF16,
        DType::F16 => FloatKind::F16,
        DType::F64 => FloatKind::F64,
        _ => FloatKind::F32,
    }))
}

/// As in Burn's own ops, tensors with and without autodiff mix freely.
pub(crate) fn check_devices(
    expected: &Device,
    tensors: impl Iterator<Item = (&'static str, Device)>,
) -> Result<(), AttentionError> {
    let plain = |device: &Device| -> DispatchDevice { device.as_dispatch().clone().inner() };
    let mut first_strategy = None;
    for (tensor, device) in tensors {
        if plain(&device) != plain(expected) {
            let [found, expected] = [&device, expected].map(|device| format!("{:?}", plain(device)));
            return Err(AttentionError::DeviceMismatch { tensor, found, expected });
        }
        if let Some(strategy) = device.gradient_checkpointing_strategy() {
            let &mut (other, first) = first_strategy.get_or_insert((tensor, strategy));
            if strategy != first {
                return Err(AttentionError::CheckpointingMismatch { tensor, other });
            }
        }
    }
    Ok(())
}

/// Joins the mask, the scores, the bias, the sinks and dropout into one rule.
fn compose(attention: &Attention, retain: Option<Expression>) -> Result<Program, AttentionError> {
    let mut builder = Builder::default();
    let mut rule = attention.mask.as_ref().map(|mask| mask.compose(&mut builder)).unwrap_or_default();
    for score in attention.scores.iter().chain(&attention.biases) {
        rule.score = Some(builder.import(score.expression(), rule.score));
    }
    rule.score = rule.score.filter(|&score| *builder.node(score) != Node::Leaf(Leaf::Score));
    rule.sink = attention.sinks.as_ref().map(|sinks| builder.import(sinks, None));
    builder.finish(rule, retain.as_ref())
}

/// `sizes` is `[batch, heads, queries, keys]`.
pub(crate) fn check_captures(program: &Program, sizes: [usize; 4]) -> Result<(), AttentionError> {
    program.captures.iter().try_for_each(|capture| check_capture(capture, sizes))
}

fn check_capture(capture: &Capture, sizes: [usize; 4]) -> Result<(), AttentionError> {
    let [batch, heads, queries, keys] = sizes;
    let found = capture.tensor.shape().to_vec();
    if matches!(capture.tensor.dtype(), DType::QFloat(_)) {
        return Err(AttentionError::Quantized { tensor: capture.name });
    }
    let size = |axis: &Axis| match axis {
        Axis::Batch => batch,
        Axis::Heads => heads,
        Axis::Queries => queries,
        Axis::Keys | Axis::Tokens => keys,
    };
    let by_token = capture.axes.contains(&Axis::Tokens);
    if !capture
        .axes
        .iter()
        .zip(&found)
        .all(|(axis, &found)| found == size(axis) || (found == 1 && *axis != Axis::Tokens))
    {
        let broadcast = if by_token { "the batch size" } else { "a size that is to broadcast" };
        return Err(AttentionError::CaptureShape {
            tensor: capture.name,
            found,
            expected: capture.axes.iter().map(size).collect(),
            broadcast,
        });
    }
    if by_token && queries > keys {
        return Err(AttentionError::QueriesWithoutDocument { queries, keys });
    }
    let is_read = !sizes.contains(&0);
    if is_read && found.contains(&0) {
        return Err(AttentionError::EmptyCapture { shape: found });
    }
    Ok(())
}
