//! The keys and values that a cached call reads.

use super::Step;
use crate::{
    AttentionError,
    check::check_cache_shapes,
    placement::{Indices, Placement, read, validate_offsets},
};
use burn::tensor::{Int, Tensor};
use burn_flash_attention_kernels::{ScheduleCache, Sequences};
use std::sync::Arc;

/// The keys and values of some sequences, for [`forward_cached`](crate::Attention::forward_cached).
/// A [`Step`](super::Step) gives those of a [`KvCache`](super::KvCache); make one yourself for your own tensors.
///
/// Lengths, offsets and page numbers stay on the device and may be of any integer type. Wrong ones are
/// clamped, so no kernel hangs, or reads or writes out of bounds. [`validate`](Self::validate) names them.
/// What lies past a length, or in a page of your own that is wholly behind the mask's band, never reaches a result, even if
/// it is NaN.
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
    pools: Pools,
    layout: Layout,
    value_size: Option<usize>,
}

/// k and v.
#[derive(Debug, Clone)]
#[allow(clippy::large_enum_variant)] // a box would cost each layer an allocation
enum Pools {
    Given([Tensor<4>; 2]),
    Layer(Step, usize),
}

/// Where the sequences lie.
#[derive(Debug, Clone)]
#[allow(clippy::large_enum_variant)] // as above
enum Layout {
    Given(Placement),
    Step(Step),
    /// A step's keys for other queries, with their offsets and the schedules of those.
    Requeried(Step, Indices, Arc<ScheduleCache>),
}

impl CachedKeys {
    fn new(pools: [Tensor<4>; 2], lengths: Tensor<1, Int>, table: Option<Tensor<2, Int>>) -> Self {
        let (lengths, table) = (lengths.into_dispatch(), table.map(Tensor::into_dispatch));
        let placement = Placement::new(Sequences::Cached { query_offsets: None, lengths, table });
        Self { pools: Pools::Given(pools), layout: Layout::Given(placement), value_size: None }
    }

    pub(super) fn of_step(step: Step, layer: usize) -> Self {
        Self { pools: Pools::Layer(step.clone(), layer), layout: Layout::Step(step), value_size: None }
    }

    /// Sequence `b` has the first `lengths[b]` rows of batch entry `b`. k is `[B, Hkv, capacity, D]` and v is
    /// `[B, Hkv, capacity, Dv]`, in any strides.
    pub fn contiguous(k: Tensor<4>, v: Tensor<4>, lengths: Tensor<1, Int>) -> Self {
        Self::new([k, v], lengths, None)
    }

    /// Sequence `b` has the first `lengths[b]` rows of the pages in row `b` of `block_table`. k is
    /// `[pages, Hkv, page size, D]` and v is `[pages, Hkv, page size, Dv]`, in any strides. The page size is a
    /// power of two from 16 on.
    pub fn paged(k: Tensor<4>, v: Tensor<4>, block_table: Tensor<2, Int>, lengths: Tensor<1, Int>) -> Self {
        Self::new([k, v], lengths, Some(block_table))
    }

    /// Gives sequence `b` the queries `offsets[b]..offsets[b + 1]`. Without this, all have equally many.
    pub fn query_offsets(self, offsets: Tensor<1, Int>) -> Self {
        let layout = match self.layout {
            Layout::Given(placement) => Layout::Given(requeried(placement, offsets.into_dispatch(), Arc::default())),
            Layout::Step(step) | Layout::Requeried(step, ..) => {
                Layout::Requeried(step, offsets.into_dispatch(), Arc::default())
            }
        };
        Self { layout, ..self }
    }

    /// Takes only the first `size` channels of v for the values, without the copy that Burn's `narrow` would make. For a
    /// latent cache, whose values are the first channels of its keys, pass k as v too: each key is then loaded once.
    pub fn value_size(self, size: usize) -> Self {
        Self { value_size: Some(size), ..self }
    }

    /// The same sequences in the tensors of another layer. The two share their schedule of tiles.
    pub fn with_tensors(&self, k: Tensor<4>, v: Tensor<4>) -> Self {
        Self { pools: Pools::Given([k, v]), layout: self.layout.clone(), value_size: self.value_size }
    }

    /// What a call with so many queries reads now.
    pub(crate) fn resolve(&self, queries: usize) -> Result<([Tensor<4>; 2], Placement), AttentionError> {
        let placement = match &self.layout {
            Layout::Given(placement) => placement.clone(),
            Layout::Step(step) => step.placement(Some(queries))?,
            Layout::Requeried(step, offsets, schedules) => {
                requeried(step.placement(None)?, offsets.clone(), schedules.clone())
            }
        };
        let (pools, fp8) = match &self.pools {
            Pools::Given(pools) => {
                if let Layout::Step(step) | Layout::Requeried(step, ..) = &self.layout {
                    step.check_pool(pools[0].dims())?;
                }
                (pools.clone(), None)
            }
            Pools::Layer(step, layer) => step.written_pools(*layer, matches!(self.layout, Layout::Requeried(..)))?,
        };
        let values_in_keys = if let Pools::Layer(step, _) = &self.pools { step.pools.values_in_keys } else { None };
        Ok((pools, Placement { value_size: self.value_size.or(values_in_keys), fp8, ..placement }))
    }

    /// For this crate's tests: among how many cubes the kept schedules split each tile.
    #[doc(hidden)]
    #[cfg(feature = "cubecl")]
    pub fn splits(&self) -> Vec<Vec<usize>> {
        match (&self.pools, &self.layout) {
            (Pools::Given([k, _]), Layout::Given(Placement { schedules: Some(schedules), .. })) => {
                crate::plan::client(&k.device()).map_or_else(Vec::new, |client| schedules.splits(&client))
            }
            _ => Vec::new(),
        }
    }

    /// Reads the lengths, offsets and page numbers, and names the first that is wrong for a call with
    /// `query_tokens` queries. This waits for the device, which no call does.
    pub fn validate(&self, query_tokens: usize) -> Result<(), AttentionError> {
        let ([k, _], placement) = self.resolve(query_tokens)?;
        let [pages, _, page_size, _] = k.dims();
        let capacity = check_cache_shapes(query_tokens, k.dims(), &placement.sequences)?;
        let Sequences::Cached { query_offsets, lengths, table } = &placement.sequences else {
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

/// The same keys for other queries.
fn requeried(placement: Placement, offsets: Indices, schedules: Arc<ScheduleCache>) -> Placement {
    let Sequences::Cached { lengths, table, .. } = placement.sequences.clone() else {
        unreachable!("the keys are cached")
    };
    let sequences = Sequences::Cached { query_offsets: Some(offsets), lengths, table };
    Placement { sequences, schedules: Some(schedules), shared: None, ..placement }
}
