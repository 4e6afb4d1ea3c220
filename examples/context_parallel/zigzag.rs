//! How a sequence is dealt out to devices.

use burn::tensor::{Device, Tensor};
use std::ops::Range;

/// A device's two chunks of a `[B, H, S, D]` tensor.
pub type Shard = [Tensor<4>; 2];

/// With N devices the sequence has 2N chunks, and device `n` has the n-th from the start and the n-th from the end.
/// Under a causal mask, each device then has as much work as any other at every step of the ring.
pub struct Zigzag {
    pub devices: Vec<Device>,
    pub length: usize,
}

impl Zigzag {
    /// The positions of a device's chunks.
    pub fn chunks(&self, rank: usize) -> [Range<usize>; 2] {
        let count = 2 * self.devices.len();
        [rank, count - 1 - rank].map(|chunk| chunk * self.length / count..(chunk + 1) * self.length / count)
    }

    /// # Panics
    ///
    /// If the sequence has fewer tokens than chunks.
    pub fn scatter(&self, whole: &Tensor<4>) -> Vec<Shard> {
        assert!(self.length >= 2 * self.devices.len(), "each device needs two tokens at least");
        let shard = |(rank, device): (usize, &Device)| {
            self.chunks(rank).map(|chunk| whole.clone().narrow(2, chunk.start, chunk.len()).to_device(device))
        };
        self.devices.iter().enumerate().map(shard).collect()
    }

    pub fn gather(shards: Vec<Shard>, device: &Device) -> Tensor<4> {
        let (early, late): (Vec<_>, Vec<_>) = shards.into_iter().map(|[early, late]| (early, late)).unzip();
        Tensor::cat(early.into_iter().chain(late.into_iter().rev()).map(|chunk| chunk.to_device(device)).collect(), 2)
    }
}
