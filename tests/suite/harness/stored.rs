//! Putting a case's keys into a cache.

use super::{Array, Case, Pack, as_pack, vector};
use burn::tensor::{DType, Device, Int, Tensor};
use burn_flash_attention::{CachedKeys, KvCache, SequenceId};
use std::ops::Range;

/// A pack's keys and values in a cache whose other memory is NaN.
pub struct Stored {
    pub pools: [Array; 2],
    /// Its rows are one page longer than the longest sequence needs.
    table: Option<Vec<Vec<i64>>>,
}

impl Stored {
    pub fn contiguous(case: &Case, pack: &Pack, capacity: usize) -> Self {
        let sequences: Vec<_> = pack.sequences().collect();
        let pools = [&case.k, &case.v].map(|array| {
            Array::from_fn(
                [sequences.len(), array.shape[1], capacity, array.shape[3]],
                |[sequence, head, row, channel]| {
                    sequences[sequence]
                        .2
                        .clone()
                        .nth(row)
                        .map_or(f64::NAN, |token| array.part(&[0, head, token])[channel])
                },
            )
        });
        Self { pools, table: None }
    }

    /// The pages are out of order, and page 0 is unused.
    pub fn paged(case: &Case, pack: &Pack, size: usize) -> Self {
        let counts: Vec<_> = pack.lengths().map(|length| (length as usize).div_ceil(size)).collect();
        let (pages, width) = (counts.iter().sum::<usize>(), counts.iter().max().unwrap_or(&0) + 1);
        let mut numbers = (1..=pages as i64).rev().step_by(2).chain((1..pages as i64).rev().step_by(2));
        let row = |&count: &usize| numbers.by_ref().take(count).chain(std::iter::repeat(0)).take(width).collect();
        let table: Vec<Vec<i64>> = counts.iter().map(row).collect();
        let pools = [&case.k, &case.v].map(|array| {
            let mut pool = Array::full(&[pages + 1, array.shape[1], size, array.shape[3]], f64::NAN);
            for (sequence, _, keys) in pack.sequences() {
                for (head, (key, token)) in
                    (0..array.shape[1]).flat_map(|head| keys.clone().enumerate().map(move |key| (head, key)))
                {
                    let page = table[sequence][key / size] as usize;
                    pool.part_mut(&[page, head, key % size]).copy_from_slice(array.part(&[0, head, token]));
                }
            }
            pool
        });
        Self { pools, table: Some(table) }
    }

    fn table(&self, device: &Device) -> Option<Tensor<2, Int>> {
        self.table
            .as_ref()
            .map(|table| vector(table.concat(), DType::I32, device).reshape([table.len(), table[0].len()]))
    }

    pub fn keys(&self, lengths: Tensor<1, Int>, dtype: DType) -> CachedKeys {
        let device = lengths.device();
        let [k, v] = self.pools.each_ref().map(|pool| pool.tensor(&device, dtype));
        match self.table(&device) {
            Some(table) => CachedKeys::paged(k, v, table, lengths),
            None => CachedKeys::contiguous(k, v, lengths),
        }
    }

    pub fn keys_of(&self, pack: &Pack, dtype: DType, device: &Device) -> CachedKeys {
        self.keys(vector(pack.lengths(), DType::I32, device), dtype).query_offsets(pack.offsets(device)[0].clone())
    }
}

/// Gives each sequence a range of the case's keys and values, in the first layer.
pub fn write_tokens(
    cache: &mut KvCache,
    case: &Case,
    batch: &[(SequenceId, Range<usize>)],
    device: &Device,
) -> CachedKeys {
    let step =
        cache.reserve(&batch.iter().map(|(sequence, tokens)| (*sequence, tokens.len())).collect::<Vec<_>>()).unwrap();
    let tokens: Vec<usize> = batch.iter().flat_map(|(_, tokens)| tokens.clone()).collect();
    if !tokens.is_empty() {
        let [k, v] = [&case.k, &case.v].map(|array| as_pack(array.rows(&tokens).tensor(device, case.dtype)));
        step.write(0, k, v).unwrap();
    }
    step.keys(0).unwrap()
}
