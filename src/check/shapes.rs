//! Whether the shapes of a call agree.

use crate::{AttentionError, placement::Indices};
use burn::backend::TensorMetadata;
use burn_flash_attention_kernels::{Arrangement, MAX_LENGTH, SMALLEST_PAGE, Sequences};

/// Gives how the sequences lie, and the rows of k or the most keys that a cache holds for a sequence.
pub(super) fn check_shapes(
    q: [usize; 4],
    k: [usize; 4],
    v: [usize; 4],
    sequences: &Sequences<Indices>,
) -> Result<(Arrangement, usize), AttentionError> {
    check_agreement(q, k, v, sequences)?;
    if !q[1].is_multiple_of(k[1]) {
        return Err(AttentionError::HeadCount { query_heads: q[1], key_heads: k[1] });
    }
    if let Some((tensor, _)) = [("q and k", q[3]), ("v", v[3])].into_iter().find(|&(_, size)| size == 0) {
        return Err(AttentionError::EmptyHead { tensor });
    }
    let (arrangement, keys) = match sequences {
        Sequences::Dense => (Arrangement::Dense, k[2]),
        Sequences::Cached { lengths, .. } => {
            (Arrangement::Cached(lengths.shape()[0]), check_cache_shapes(q[2], k, sequences)?)
        }
        _ => (Arrangement::Packed(check_packed_shapes(q[2], sequences)?), k[2]),
    };
    check_sizes([q[0], q[1], q[2], keys])?;
    if let Arrangement::Packed(sequences) | Arrangement::Cached(sequences) = arrangement {
        let rows = if matches!(arrangement, Arrangement::Packed(_)) { q[2].max(keys) } else { q[2] };
        check_size("number of tokens times the head count", rows.saturating_mul(q[1]))?;
        check_size("number of sequences", sequences)?;
    }
    Ok((arrangement, keys))
}

fn check_agreement(
    q: [usize; 4],
    k: [usize; 4],
    v: [usize; 4],
    sequences: &Sequences<Indices>,
) -> Result<(), AttentionError> {
    let is_cached = matches!(sequences, Sequences::Cached { .. });
    let agreements = [
        ("batch sizes", "q and k", is_cached || q[0] == k[0]),
        (if is_cached { "first axes" } else { "batch sizes" }, "k and v", k[0] == v[0]),
        ("head counts", "k and v", k[1] == v[1]),
        ("lengths", "k and v", k[2] == v[2]),
        ("head sizes", "q and k", q[3] == k[3]),
    ];
    let Some(&(axis, between, _)) = agreements.iter().find(|(.., agree)| !agree) else { return Ok(()) };
    let packed = |[_, heads, tokens, size]: [usize; 4]| vec![tokens, heads, size];
    Err(match sequences {
        Sequences::Dense => AttentionError::ShapeMismatch { axis, between, q: q.into(), k: k.into(), v: v.into() },
        Sequences::Cached { .. } => {
            AttentionError::CachedShapeMismatch { axis, between, q: packed(q), k: k.into(), v: v.into() }
        }
        _ => AttentionError::PackedShapeMismatch { axis, between, q: packed(q), k: packed(k), v: packed(v) },
    })
}

/// Gives the most sequences that there can be.
pub(crate) fn check_packed_shapes(tokens: usize, sequences: &Sequences<Indices>) -> Result<usize, AttentionError> {
    match sequences {
        Sequences::Offsets { queries, keys } => {
            let offsets = queries.shape()[0];
            check_index_shape("the offsets", queries, offsets > 0, || "one more than the sequences".into())?;
            check_index_shape("the key offsets", keys, keys.shape()[0] == offsets, || {
                format!("{offsets}, as for the queries")
            })?;
            Ok(offsets - 1)
        }
        Sequences::Lengths(lengths) => Ok(lengths.shape()[0]),
        Sequences::Positions(ids) => {
            check_index_shape("the position ids", ids, ids.shape()[0] == tokens, || {
                format!("{tokens}, one for each token")
            })?;
            Ok(tokens)
        }
        Sequences::Dense | Sequences::Cached { .. } => unreachable!("the sequences are packed"),
    }
}

/// Gives the most keys that the cache holds for a sequence.
pub(crate) fn check_cache_shapes(
    tokens: usize,
    k: [usize; 4],
    sequences: &Sequences<Indices>,
) -> Result<usize, AttentionError> {
    let Sequences::Cached { query_offsets, lengths, table } = sequences else { unreachable!("the keys are cached") };
    let count = lengths.shape()[0];
    match query_offsets {
        Some(offsets) => check_index_shape("the query offsets", offsets, offsets.shape()[0] == count + 1, || {
            format!("{}, one more than the lengths", count + 1)
        })?,
        None if !tokens.is_multiple_of(count) => {
            return Err(AttentionError::UnevenQueries { tokens, sequences: count });
        }
        None => (),
    }
    let Some(table) = table else {
        check_index_shape("the lengths", lengths, count == k[0], || {
            format!("{}, one for each batch entry of k", k[0])
        })?;
        return Ok(k[2]);
    };
    check_index_shape("the rows of the block table", table, table.shape()[0] == count, || {
        format!("{count}, one for each length")
    })?;
    check_page_size(k[2])?;
    Ok(if k[0] == 0 { 0 } else { table.shape()[1].saturating_mul(k[2]) })
}

pub(crate) fn check_page_size(size: usize) -> Result<(), AttentionError> {
    match size.is_power_of_two() && size >= SMALLEST_PAGE {
        true => Ok(()),
        false => Err(AttentionError::PageSize { size, least: SMALLEST_PAGE }),
    }
}

fn check_index_shape(
    tensor: &'static str,
    indices: &Indices,
    fits: bool,
    expected: impl FnOnce() -> String,
) -> Result<(), AttentionError> {
    match fits {
        true => Ok(()),
        false => Err(AttentionError::SequenceCount { tensor, found: indices.shape()[0], expected: expected() }),
    }
}

pub(crate) fn check_sizes([batch, heads, queries, keys]: [usize; 4]) -> Result<(), AttentionError> {
    check_size("batch size times the head count", batch.saturating_mul(heads))?;
    check_size("number of queries", queries)?;
    check_size("number of keys", keys)
}

pub(crate) fn check_size(axis: &'static str, size: usize) -> Result<(), AttentionError> {
    if size > MAX_LENGTH { Err(AttentionError::TooLarge { axis, size, limit: MAX_LENGTH }) } else { Ok(()) }
}
