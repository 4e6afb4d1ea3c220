//! Where the sequences of a call lie, and reading that on the host.

use crate::{AttentionError, rule::Expression};
use burn::{
    backend::{DispatchTensor, TensorMetadata},
    tensor::{DType, Device, Int, Tensor},
};
use burn_flash_attention_kernels::{Prefixes, ScheduleCache, Sequences};
use std::{ops::Range, sync::Arc};

/// An int tensor of any rank.
pub(crate) type Indices = DispatchTensor;

#[derive(Debug, Clone)]
pub(crate) struct Placement {
    pub sequences: Sequences<Indices>,
    /// `None` for a dense call.
    #[cfg_attr(not(feature = "cubecl"), expect(dead_code))]
    pub schedules: Option<Arc<ScheduleCache>>,
    /// So many queries, and so many keys, the host knows a sequence with queries to have.
    pub longest: [Option<usize>; 2],
    pub window: Option<Window>,
    /// The values are only so many first channels of v.
    pub value_size: Option<usize>,
    pub fp8: Option<Fp8Rows>,
    pub shared: Option<Arc<Shared>>,
}

/// What k and v stand for, if they are the pools of an FP8 cache.
#[derive(Debug, Clone)]
pub(crate) struct Fp8Rows {
    pub scales: Tensor<4>,
    pub dtype: DType,
    /// The channels of k and of v.
    pub sizes: [usize; 2],
}

/// The same sequences of a cache, with the prefixes that they share apart.
#[derive(Debug)]
#[cfg_attr(not(feature = "cubecl"), expect(dead_code))]
pub(crate) struct Shared {
    pub prefixes: Prefixes<Indices>,
    /// The prefixes that the tensors have room for, and the most queries of one.
    pub count: usize,
    pub longest_queries: usize,
    /// The keys that follow the prefixes.
    pub rest: Sequences<Indices>,
    /// Those of the rest, and those of the prefixes.
    pub schedules: [Arc<ScheduleCache>; 2],
}

/// Of a cache whose sequences lack their early keys.
#[derive(Debug, Clone)]
pub(crate) struct Window {
    /// The last keys that a query may see.
    pub size: usize,
    /// The position of what the kernels take for a sequence's first key.
    pub first_key: Expression,
}

impl Placement {
    pub const DENSE: Self = Self {
        sequences: Sequences::Dense,
        schedules: None,
        longest: [None; 2],
        window: None,
        value_size: None,
        fp8: None,
        shared: None,
    };

    pub fn new(sequences: Sequences<Indices>) -> Self {
        Self { sequences, schedules: Some(Arc::default()), ..Self::DENSE }
    }

    /// The tensors of a call, with its own made by `convert`. If it `shares`, its [`Shared`] prefixes are apart.
    #[cfg(feature = "cubecl")]
    pub fn inputs<T>(
        &self,
        shares: bool,
        [q, k, v]: [T; 3],
        captures: Vec<T>,
        mut convert: impl FnMut(DispatchTensor) -> T,
    ) -> burn_flash_attention_kernels::Inputs<T> {
        let shared = self.shared.as_ref().filter(|_| shares);
        let sequences = shared.map_or(&self.sequences, |shared| &shared.rest).clone().map(&mut convert);
        let scales = self.fp8.as_ref().map(|fp8| convert(fp8.scales.clone().into_dispatch()));
        let prefixes = shared.map(|shared| shared.prefixes.clone().map(convert));
        burn_flash_attention_kernels::Inputs { q, k, v, captures, sequences, scales, prefixes }
    }

    /// Whether the host knows the number of sequences.
    pub fn is_counted(&self) -> bool {
        !matches!(self.sequences, Sequences::Positions(_))
    }

    pub fn devices(&self) -> impl Iterator<Item = (&'static str, Device)> {
        self.sequences
            .iter()
            .map(|tensor| ("a tensor of offsets, lengths, positions or pages", Device::new(tensor.device())))
    }
}

/// Waits for the elements, row by row.
pub(crate) fn read(indices: &Indices) -> Vec<i128> {
    let data = match indices.shape().num_dims() {
        _ if indices.shape().num_elements() == 0 => return Vec::new(),
        1 => Tensor::<1, Int>::from_dispatch(indices.clone()).into_data(),
        _ => Tensor::<2, Int>::from_dispatch(indices.clone()).into_data(),
    };
    match indices.dtype() {
        DType::U64 => data.iter::<u64>().map(i128::from).collect(),
        _ => data.iter::<i64>().map(i128::from).collect(),
    }
}

pub(crate) fn clamped(value: i128, most: usize) -> usize {
    value.clamp(0, most as i128) as usize
}

/// The rows of each sequence, with wrong offsets mended as the kernels mend them.
pub(crate) fn ranges(offsets: &[i128], tokens: usize) -> Vec<Range<usize>> {
    let mut start = clamped(offsets[0], tokens);
    let next = |&end: &i128| {
        let range = start..clamped(end, tokens).max(start);
        start = range.end;
        range
    };
    offsets[1..].iter().map(next).collect()
}

pub(crate) fn validate_offsets(tensor: &'static str, offsets: &[i128], tokens: usize) -> Result<(), AttentionError> {
    let mut last = 0;
    for (index, &value) in offsets.iter().enumerate() {
        let fault = match value {
            ..0 => "which is negative".to_owned(),
            _ if value < last => format!("after {last}; offsets must not fall"),
            _ if value > tokens as i128 => format!("which is past the {tokens} tokens"),
            _ => {
                last = value;
                continue;
            }
        };
        return Err(AttentionError::WrongIndex { tensor, index: vec![index], value, fault });
    }
    Ok(())
}
