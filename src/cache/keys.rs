//! The keys and values that a cached call reads.

use crate::{
    AttentionError,
    check::check_cache_shapes,
    placement::{Placement, read, validate_offsets},
};
use burn::tensor::{Int, Tensor};
use burn_flash_attention_kernels::Sequences;

/// The keys and values of some sequences, for [`forward_cached`](crate::Attention::forward_cached).
/// A [`Step`](super::Step) gives those of a [`KvCache`](super::KvCache); make one yourself for your own tensors.
///
/// Lengths, offsets and page numbers stay on the device and may be of any integer type. Wrong ones are
/// clamped, so no kernel hangs, or reads or writes out of bounds. [`validate`](Self::validate) names them.
/// What lies past a length never reaches a result, even if it is NaN.
///
/// ```
/// # use burn::tensor::{Device, Distribution, Int, Tensor};
/// # use burn_flash_attention::{Attention, CachedKeys, Mask};
/// # let device = Device::flex();
/// let pool = || Tensor::<4>::random([8, 2, 16, 32], Distribution::Default, &device); // 8 pages of 16
/// let table = Tensor::<2, Int>::from_data([[5, 2], [7, 0]], &device);
/// let keys = CachedKeys::paged(pool(), pool(), table, Tensor::from_data([20, 3], &device));
/// keys.validate(2)?;
///
/// let q = Tensor::<3>::random([2, 4, 32], Distribution::Default, &device); // a query for each sequence
/// let out = Attention::new().mask(Mask::causal()).forward_cached(q, &keys);
/// # assert_eq!(out.dims(), [2, 4, 32]);
/// # Ok::<(), burn_flash_attention::AttentionError>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct CachedKeys {
    pub(crate) k: Tensor<4>,
    pub(crate) v: Tensor<4>,
    pub(crate) placement: Placement,
}

impl CachedKeys {
    /// Sequence `b` has the first `lengths[b]` rows of batch entry `b`. k is `[B, Hkv, capacity, D]` and v is
    /// `[B, Hkv, capacity, Dv]`, in any strides.
    pub fn contiguous(k: Tensor<4>, v: Tensor<4>, lengths: Tensor<1, Int>) -> Self {
        let sequences = Sequences::Cached { query_offsets: None, lengths: lengths.into_dispatch(), table: None };
        Self { k, v, placement: Placement::new(sequences) }
    }

    /// Sequence `b` has the first `lengths[b]` rows of the pages in row `b` of `block_table`. k is
    /// `[pages, Hkv, page size, D]` and v is `[pages, Hkv, page size, Dv]`, in any strides. The page size is a
    /// power of two from 16 on.
    pub fn paged(k: Tensor<4>, v: Tensor<4>, block_table: Tensor<2, Int>, lengths: Tensor<1, Int>) -> Self {
        let table = Some(block_table.into_dispatch());
        Self {
            k,
            v,
            placement: Placement::new(Sequences::Cached {
                query_offsets: None,
                lengths: lengths.into_dispatch(),
                table,
            }),
        }
    }

    /// Gives sequence `b` the queries `offsets[b]..offsets[b + 1]`. Without this, all have equally many.
    pub fn query_offsets(self, offsets: Tensor<1, Int>) -> Self {
        let Sequences::Cached { lengths, table, .. } = self.placement.sequences else {
            unreachable!("the keys are cached")
        };
        let sequences = Sequences::Cached { query_offsets: Some(offsets.into_dispatch()), lengths, table };
        Self { placement: Placement::new(sequences), ..self }
    }

    /// The same sequences in the tensors of another layer. The two share their schedule of tiles.
    pub fn with_tensors(&self, k: Tensor<4>, v: Tensor<4>) -> Self {
        Self { k, v, placement: self.placement.clone() }
    }

    /// Reads the lengths, offsets and page numbers, and names the first that is wrong for a call with
    /// `query_tokens` queries. This waits for the device, which no call does.
    pub fn validate(&self, query_tokens: usize) -> Result<(), AttentionError> {
        let [pages, _, page_size, _] = self.k.dims();
        let capacity = check_cache_shapes(query_tokens, self.k.dims(), &self.placement.sequences)?;
        let Sequences::Cached { query_offsets, lengths, table } = &self.placement.sequences else {
            unreachable!("the keys are cached")
        };
        if let Some(offsets) = query_offsets {
            validate_offsets("the tensor of query offsets", &read(offsets), query_tokens)?;
        }
        let table = table.as_ref().map(read);
        for (sequence, value) in read(lengths).into_iter().enumerate() {
            let Some(length) = usize::try_from(value).ok().filter(|&length| length <= capacity) else {
                let fault = format!("but a sequence has room for 0 to {capacity} keys");
                return Err(AttentionError::WrongIndex {
                    tensor: "the tensor of lengths",
                    index: vec![sequence],
                    value,
                    fault,
                });
            };
            let used = table
                .iter()
                .flat_map(|table| &table[sequence * (capacity / page_size)..][..length.div_ceil(page_size)]);
            if let Some((column, &value)) = used.enumerate().find(|(_, page)| !(0..pages as i128).contains(page)) {
                let fault = format!("but there are {pages} pages");
                return Err(AttentionError::WrongIndex {
                    tensor: "the block table",
                    index: vec![sequence, column],
                    value,
                    fault,
                });
            }
        }
        Ok(())
    }
}
