//! Causal ring attention. Queries stay on their device, and keys and values go round.
//!
//! Autodiff would keep every shard of the keys that passes by. So nothing here has autodiff: a device keeps only what
//! is its own, and backward passes the keys round again, with their gradients behind them.

use super::zigzag::{Shard, Zigzag};
use burn::tensor::{DType, Device, Tensor};
use burn_flash_attention::{Attention, AttentionError, Mask, merge};

pub struct Ring {
    layout: Zigzag,
    /// For each device, which must have the tensors that its rules capture.
    attentions: Vec<Attention>,
}

/// All that a device keeps between the passes.
pub struct Kept {
    q: Shard,
    keys: [Shard; 2],
    /// The output and the log-sum-exp of each chunk, over all keys.
    merged: [(Tensor<4>, Tensor<3>); 2],
}

impl Kept {
    pub fn out(&self) -> Shard {
        self.merged.clone().map(|(out, _)| out)
    }

    pub fn bytes(&self) -> usize {
        let (outs, rows) = (self.out(), self.merged.iter().map(|(_, lse)| bytes(lse)));
        self.keys.iter().chain([&self.q, &outs]).flatten().map(bytes).chain(rows).sum()
    }
}

fn bytes<const D: usize>(tensor: &Tensor<D>) -> usize {
    tensor.shape().num_elements() * tensor.dtype().size()
}

/// What goes round: the shards of k and v from device `owner`, and in backward their gradients too.
struct Parcel<const N: usize> {
    owner: usize,
    shards: [Shard; N],
}

/// Sums are in f32, so that 16-bit results are not rounded again at every step.
fn zeros_like(shard: &Shard) -> Shard {
    shard.each_ref().map(|chunk| Tensor::zeros(chunk.dims(), (&chunk.device(), DType::F32)))
}

impl Ring {
    /// `attention` gives the rules of the whole sequence, to which the causal mask is added. It must have no sinks,
    /// which every block would count again.
    pub fn new(layout: Zigzag, attention: impl Fn(&Device) -> Attention) -> Self {
        let attentions = layout.devices.iter().map(|device| attention(device).mask(Mask::causal())).collect();
        Self { layout, attentions }
    }

    pub fn layout(&self) -> &Zigzag {
        &self.layout
    }

    /// Each input has a shard for each device.
    pub fn forward(&self, [q, k, v]: [Vec<Shard>; 3]) -> Vec<Kept> {
        let keys: Vec<[Shard; 2]> = k.into_iter().zip(v).map(Into::into).collect();
        let mut merged: Vec<[Option<(Tensor<4>, Tensor<3>)>; 2]> = vec![[None, None]; q.len()];
        let mut parcels: Vec<_> =
            keys.iter().cloned().enumerate().map(|(owner, shards)| Parcel { owner, shards }).collect();
        for step in 0..q.len() {
            if step > 0 {
                parcels = self.pass_on(parcels);
            }
            for (rank, Parcel { owner, shards: [k, v] }) in parcels.iter().enumerate() {
                for ([row, column], block) in self.blocks(rank, *owner) {
                    let (out, lse) = block.forward_with_lse(q[rank][row].clone(), k[column].clone(), v[column].clone());
                    let so_far = merged[rank][row].take();
                    merged[rank][row] = Some(merge(so_far.into_iter().chain([(out.cast(DType::F32), lse)])));
                }
            }
        }
        let keep = |((q, keys), merged): ((Shard, _), [Option<(Tensor<4>, _)>; 2])| {
            let merged = merged.map(|chunk| chunk.expect("a chunk sees itself"));
            Kept { merged: merged.map(|(out, lse)| (out.cast(q[0].dtype()), lse)), q, keys }
        };
        q.into_iter().zip(keys).zip(merged).map(keep).collect()
    }

    /// The gradients of q, k and v, each on the device that has its shard.
    pub fn backward(&self, kept: &[Kept], out_gradient: &[Shard]) -> Result<[Vec<Shard>; 3], AttentionError> {
        let mut dq: Vec<Shard> = kept.iter().map(|own| zeros_like(&own.q)).collect();
        let parcel = |(owner, own): (usize, &Kept)| {
            let ([dk, dv], [k, v]) = (own.keys.each_ref().map(zeros_like), own.keys.clone());
            Parcel { owner, shards: [k, v, dk, dv] }
        };
        let mut parcels: Vec<_> = kept.iter().enumerate().map(parcel).collect();
        for step in 0..kept.len() {
            if step > 0 {
                parcels = self.pass_on(parcels);
            }
            for (rank, Parcel { owner, shards: [k, v, dk, dv] }) in parcels.iter_mut().enumerate() {
                for ([row, column], block) in self.blocks(rank, *owner) {
                    let [q, k, v] = [&kept[rank].q[row], &k[column], &v[column]].map(Tensor::clone);
                    let (merged, incoming) = (kept[rank].merged[row].clone(), out_gradient[rank][row].clone());
                    let terms = block.backward_shard(q, k, v, merged, incoming)?;
                    for (sum, term) in [&mut dq[rank][row], &mut dk[column], &mut dv[column]].into_iter().zip(terms) {
                        sum.inplace(|sum| sum + term.cast(DType::F32));
                    }
                }
            }
        }
        // One more step takes the gradients home.
        let gradients = |Parcel { owner, shards: [_, _, dk, dv] }| Parcel { owner, shards: [dk, dv] };
        let home = self.pass_on(parcels.into_iter().map(gradients).collect());
        let (dk, dv) = home.into_iter().map(|Parcel { shards: [dk, dv], .. }| (dk, dv)).unzip();
        let dtype = kept[0].q[0].dtype();
        let rounded = |shard: Shard| shard.map(|chunk| chunk.cast(dtype));
        Ok([dq, dk, dv].map(|shards: Vec<Shard>| shards.into_iter().map(rounded).collect()))
    }

    /// The pairs of a chunk of `rank`'s queries and one of `owner`'s keys that the causal mask does not hide whole.
    fn blocks(&self, rank: usize, owner: usize) -> impl Iterator<Item = ([usize; 2], Attention)> {
        let [queries, keys] = [rank, owner].map(|device| self.layout.chunks(device).map(|chunk| chunk.start));
        let block = move |[row, column]: [usize; 2]| {
            let attention = self.attentions[rank].clone().position_offsets(queries[row], keys[column]);
            (keys[column] <= queries[row]).then_some(([row, column], attention))
        };
        [[0, 0], [0, 1], [1, 0], [1, 1]].into_iter().filter_map(block)
    }

    /// Each device sends its parcel to the next.
    fn pass_on<const N: usize>(&self, mut parcels: Vec<Parcel<N>>) -> Vec<Parcel<N>> {
        parcels.rotate_right(1);
        let send = |(Parcel { owner, shards }, device): (Parcel<N>, &Device)| Parcel {
            owner,
            shards: shards.map(|shard| shard.map(|chunk| chunk.to_device(device))),
        };
        parcels.into_iter().zip(&self.layout.devices).map(send).collect()
    }
}
