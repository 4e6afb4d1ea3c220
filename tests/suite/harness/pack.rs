//! Sequences of different lengths. A case holds them in its only batch entry.

use super::{Case, Learned, Meaning, Results, Target};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_flash_attention::{Attention, Packing};
use std::ops::Range;

pub fn vector(values: impl IntoIterator<Item = i64>, dtype: DType, device: &Device) -> Tensor<1, Int> {
    let values: Vec<i64> = values.into_iter().collect();
    let len = values.len();
    Tensor::from_data(TensorData::new(values, [len]), (device, dtype))
}

/// From `[1, H, tokens, D]` to `[tokens, H, D]`.
pub fn as_pack(batch: Tensor<4>) -> Tensor<3> {
    batch.swap_dims(1, 2).squeeze_dim(0)
}

/// The results of a packed call, as those of a dense one.
pub fn as_batch((out, lse): (Tensor<3>, Tensor<2>)) -> (Tensor<4>, Tensor<3>) {
    (out.unsqueeze_dim::<4>(0).swap_dims(1, 2), lse.transpose().unsqueeze_dim(0))
}

#[derive(Debug, Clone)]
pub struct Pack {
    pub query_offsets: Vec<usize>,
    pub key_offsets: Vec<usize>,
    /// Tokens after the last sequence.
    pub spare: usize,
}

impl Pack {
    pub fn of(lengths: &[usize]) -> Self {
        Self::cross(lengths, lengths)
    }

    pub fn cross(queries: &[usize], keys: &[usize]) -> Self {
        let offsets = |lengths: &[usize]| (0..=lengths.len()).map(|count| lengths[..count].iter().sum()).collect();
        Self { query_offsets: offsets(queries), key_offsets: offsets(keys), spare: 0 }
    }

    /// With tokens that belong to no sequence on either side.
    pub fn between(self, before: usize, spare: usize) -> Self {
        let moved = |offsets: Vec<usize>| offsets.into_iter().map(|offset| offset + before).collect();
        Self { query_offsets: moved(self.query_offsets), key_offsets: moved(self.key_offsets), spare }
    }

    /// The number, the queries and the keys of each sequence.
    pub fn sequences(&self) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
        let pairs = self.query_offsets.windows(2).zip(self.key_offsets.windows(2)).enumerate();
        pairs.map(|(number, (queries, keys))| (number, queries[0]..queries[1], keys[0]..keys[1]))
    }

    pub fn sequence_of(&self, query: usize) -> Option<(usize, Range<usize>, Range<usize>)> {
        self.sequences().find(|(_, queries, _)| queries.contains(&query))
    }

    /// The rows of q and of k.
    pub fn tokens(&self) -> [usize; 2] {
        [&self.query_offsets, &self.key_offsets].map(|offsets| offsets[offsets.len() - 1] + self.spare)
    }

    /// `heads` counts those of q and of k.
    pub fn case(&self, heads: [usize; 2], size: usize, dtype: DType) -> Case {
        let [queries, keys] = self.tokens();
        Case::cross([1, heads[0], queries, size], [heads[1], keys, size], dtype)
    }

    pub fn offsets(&self, device: &Device) -> [Tensor<1, Int>; 2] {
        [&self.query_offsets, &self.key_offsets]
            .map(|offsets| vector(offsets.iter().map(|&offset| offset as i64), DType::I32, device))
    }

    pub fn packing(&self, device: &Device) -> Packing {
        let [queries, keys] = self.offsets(device);
        Packing::cross(queries, keys)
    }

    pub fn lengths(&self) -> impl Iterator<Item = i64> {
        self.sequences().map(|(_, _, keys)| keys.len() as i64)
    }

    pub fn position_ids(&self) -> impl Iterator<Item = i64> {
        self.lengths().flat_map(|length| 0..length)
    }
}

impl Case {
    pub fn run_packed(
        &self,
        target: &Target,
        packing: &Packing,
        build: impl FnOnce(&Learned<'_>) -> Attention,
    ) -> Results {
        self.run_with(target, |learned, inputs| {
            let [q, k, v] = inputs.map(as_pack);
            as_batch(target.forced(build(learned)).forward_packed_with_lse(q, k, v, packing))
        })
    }

    #[track_caller]
    pub fn verify_packed<'a>(&self, target: &Target, pack: &'a Pack, attention: &Attention, meaning: Meaning<'a>) {
        let results = self.run_packed(target, &pack.packing(&target.device), |_| attention.clone());
        self.assert_meets(&results, &meaning.within(pack));
    }
}
