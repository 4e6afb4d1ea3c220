//! From a user's call to a validated problem.

mod captures;
mod shapes;
mod shard;

pub(crate) use captures::{check_captures, float_type};
pub(crate) use shapes::{check_cache_shapes, check_packed_shapes, check_page_size, check_size, check_sizes};
pub(crate) use shard::Shard;

use crate::{
    Attention, AttentionError,
    axes::batch_dims,
    dropout::Dropout,
    placement::{Placement, Window},
    rule::{Builder, Expression, Program},
};
use burn::{
    backend::{DispatchDevice, TensorMetadata},
    tensor::{DType, Device, Tensor},
};
use burn_flash_attention_kernels::{
    Arrangement, Band, Problem, Sequences,
    rule::{Leaf, Node},
};
use cubecl::ir::ElemType;

/// A call that every backend can run.
pub(crate) struct Checked {
    pub problem: Problem,
    pub program: Program,
    /// It is a backward pass alone, whose inputs autodiff does not track.
    pub is_backward: bool,
}

/// Each input is a batch or a pack.
pub(crate) fn check<const Q: usize, const K: usize>(
    attention: &Attention,
    q: &Tensor<Q>,
    [k, v]: [&Tensor<K>; 2],
    placement: &Placement,
) -> Result<Checked, AttentionError> {
    let (mut dims, mut dtypes) = ([k, v].map(batch_dims), [k, v].map(Tensor::dtype));
    if let Some(fp8) = &placement.fp8 {
        ([dims[0][3], dims[1][3]], dtypes) = (fp8.sizes, [fp8.dtype; 2]);
    }
    let (arrangement, keys) = shapes::check_shapes(batch_dims(q), dims[0], dims[1], &placement.sequences)?;
    let dtype = check_dtypes(q.dtype(), dtypes[0], dtypes[1])?;
    let ([batch, heads, queries, head_size], [_, key_heads, _, channels]) = (batch_dims(q), dims[1]);
    let value_size = placement.value_size.unwrap_or(channels);
    if !(1..=channels).contains(&value_size) {
        return Err(AttentionError::ValueSize { size: value_size, channels });
    }
    let scale = attention.scale.unwrap_or(1.0 / (head_size as f64).sqrt());
    let real = real_dtype(q.dtype());
    if !scale.is_finite() || (real == DType::F32 && !(scale as f32).is_finite()) {
        return Err(AttentionError::NonFiniteScale { scale, dtype: real });
    }

    let device = q.device();
    let is_training = q.is_autodiff() || k.is_autodiff() || v.is_autodiff();
    let dropout = Dropout::new(attention.dropout)?.filter(|_| is_training);
    let position_offsets = attention.position_offsets;
    let shard = position_offsets.map(|offsets| Shard::new(offsets, arrangement, [queries, keys])).transpose()?;
    let shifts = match &placement.window {
        Some(window) => window_shifts(attention, window)?,
        None => shard.map(Shard::shifts).unwrap_or_default(),
    };
    let program = compose(
        attention,
        Builder::for_call(arrangement).shifting(shifts),
        dropout.map(|dropout| dropout.retain(&device)),
    )?;
    let inputs = [("q", device.clone()), ("k", k.device()), ("v", v.device())];
    let captures = program.captures.iter().map(|capture| (capture.name, Device::new(capture.tensor.device())));
    check_devices(&device, inputs.into_iter().chain(captures).chain(placement.devices()))?;

    let band = attention.mask.as_ref().map_or(Band::ALL, |mask| mask.band(shard));
    let equal_share = match (&placement.sequences, arrangement) {
        (Sequences::Cached { query_offsets: None, .. }, Arrangement::Cached(sequences)) => {
            queries.checked_div(sequences)
        }
        _ => None,
    };
    let are_tracked = [q.is_tracked(), k.is_tracked(), v.is_tracked()];
    let longest_queries = placement.longest[0].or(equal_share);
    let problem = Problem {
        arrangement,
        is_paged: matches!(placement.sequences, Sequences::Cached { table: Some(_), .. }),
        has_window: placement.window.is_some(),
        has_fp8_cache: placement.fp8.is_some(),
        batch,
        heads,
        key_heads,
        queries,
        longest_queries: longest_queries.unwrap_or(queries),
        keys,
        head_size,
        value_size,
        dtype,
        scale,
        position_offsets,
        band,
        precision: attention.precision,
        bias: captures::bias(&program, arrangement, [queries, keys]),
        survivor_scale: dropout.map_or(1.0, Dropout::survivor_scale),
        has_backward: are_tracked.contains(&true) || program.learned().next().is_some(),
        is_deterministic: attention.is_deterministic,
        is_batch_invariant: attention.is_batch_invariant,
    };
    check_captures(
        &program,
        arrangement,
        placement.is_counted().then_some(problem.sequences()),
        [heads, queries, keys],
        shard.is_some(),
    )?;
    if let Some([first_query, first_key]) = position_offsets {
        let [queries, keys] = [first_query + queries, first_key + keys];
        captures::check_coverage(&program, [queries, keys, queries.max(keys)].map(Some))?;
    }
    if let Sequences::Cached { .. } = &placement.sequences {
        let [_, longest_keys] = placement.longest;
        captures::check_coverage(&program, [longest_queries, longest_keys, longest_keys])?;
        check_untracked(are_tracked, &program)?;
    }
    Ok(Checked { problem, program, is_backward: false })
}

/// The type in which scores and sums are kept for tensors of type `dtype`.
pub(crate) fn real_dtype(dtype: DType) -> DType {
    if dtype == DType::F64 { dtype } else { DType::F32 }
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
    Ok(captures::float_type(q))
}

/// A gradient that stopped at the cache would go unnoticed.
fn check_untracked(are_tracked: [bool; 3], program: &Program) -> Result<(), AttentionError> {
    let inputs = ["q", "k", "v"].into_iter().zip(are_tracked);
    let captures = program.learned().map(|number| (program.captures[number].name, true));
    match inputs.chain(captures).find(|&(_, is_tracked)| is_tracked) {
        Some((tensor, _)) => Err(AttentionError::GradientThroughCache { tensor }),
        None => Ok(()),
    }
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

/// Keys and queries move alike, so distances and the band stay as they are.
fn window_shifts(attention: &Attention, window: &Window) -> Result<Vec<(Leaf, Expression)>, AttentionError> {
    match attention.mask.as_ref().is_some_and(|mask| mask.is_within(window.size)) {
        true => Ok([Leaf::Key, Leaf::Offset].map(|leaf| (leaf, window.first_key.clone())).into()),
        false => Err(AttentionError::MaskBeyondWindow { window: window.size }),
    }
}

/// Joins the mask, the scores, the bias, the sinks and dropout into one rule.
fn compose(attention: &Attention, mut builder: Builder, retain: Option<Expression>) -> Result<Program, AttentionError> {
    let mut rule = attention.mask.as_ref().map(|mask| mask.compose(&mut builder)).unwrap_or_default();
    for score in attention.scores.iter().chain(&attention.biases) {
        rule.score = Some(builder.import(score.expression(), rule.score));
    }
    rule.score = rule.score.filter(|&score| *builder.node(score) != Node::Leaf(Leaf::Score));
    rule.sink = attention.sinks.as_ref().map(|sinks| builder.import(sinks, None));
    builder.finish(rule, retain.as_ref())
}
