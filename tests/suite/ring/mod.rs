//! The ring of the `context_parallel` example. Its devices are the target's and Flex, so tensors really move.

#[path = "../../../examples/context_parallel/ring.rs"]
mod example;
#[path = "../../../examples/context_parallel/zigzag.rs"]
mod zigzag;

use crate::harness::{Array, Case, Meaning, Results, Target};
use burn::tensor::{Device, Tensor};
use burn_flash_attention::{Attention, Mask, Score};
use example::{Kept, Ring};
use zigzag::Zigzag;

tests! {
    All: equals_one_device;
    Engines: a_shard_keeps_its_share;
}

fn forward(ring: &Ring, case: &Case) -> Vec<Kept> {
    let inputs = [&case.q, &case.k, &case.v].map(|array| array.tensor(&Device::flex(), case.dtype));
    ring.forward(inputs.each_ref().map(|input| ring.layout().scatter(input)))
}

fn equals_one_device(target: &Target) {
    let (own, host, slopes) = (target.plain_device(), Device::flex(), [0.25, 0.03125]);
    let case = Case::cross([1, 2, 203, 16], [1, 203, 16], target.dtype());
    let rules = |device: &Device| {
        let attention = Attention::new().mask(Mask::last_keys(150));
        let attention = attention.score(Score::alibi(Tensor::from_data(slopes, device)));
        if *device == own { target.forced(attention) } else { attention }
    };
    let meaning = Meaning::keeping(|at| (0..150).contains(&at.distance))
        .scoring(|score, at, _| score - slopes[at.head as usize] * f64::from(at.distance));
    let whole = case.run(target, &rules(&own).mask(Mask::causal()));
    case.assert_meets(&whole, &meaning);

    for shards in [2, 4] {
        let devices = [&own, &host].into_iter().cycle().take(shards).cloned().collect();
        let ring = Ring::new(Zigzag { devices, length: 203 }, rules);
        let kept = forward(&ring, &case);
        let incoming = ring.layout().scatter(&case.out_gradient.tensor(&host, case.dtype));
        let gradients = ring.backward(&kept, &incoming).unwrap();
        for shards in &gradients {
            assert!(shards.iter().zip(&ring.layout().devices).all(|([early, _], device)| early.device() == *device));
        }
        let gathered = |shards| Array::of(Zigzag::gather(shards, &host));
        let ([q, k, v], out) = (gradients.map(gathered), gathered(kept.iter().map(Kept::out).collect()));
        case.assert_meets(&Results { out, q, k, v, ..whole.clone() }, &meaning);
    }
}

/// Only the first shard is on the target's device, whose memory pool is asked.
fn a_shard_keeps_its_share(target: &Target) {
    let (own, case) = (target.plain_device(), Case::new([1, 2, 512, 64], target.dtype()));
    let whole = 4 * case.q.values.len() * case.dtype.size() + 2 * 512 * size_of::<f32>();
    let in_use = || {
        // The pool also holds what CubeCL keeps from earlier launches, and may free at any time.
        own.sync().unwrap();
        own.memory_cleanup();
        own.memory_pool_usage().expect("CubeCL has a memory pool").bytes_in_use as usize
    };
    for shards in [2, 4] {
        let devices = [own.clone()].into_iter().chain(vec![Device::flex(); shards - 1]).collect();
        let forced = |device: &Device| if *device == own { target.forced(Attention::new()) } else { Attention::new() };
        let (ring, before) = (Ring::new(Zigzag { devices, length: 512 }, forced), in_use());
        let kept = forward(&ring, &case);
        assert!(kept.iter().all(|kept| kept.bytes() == whole / shards));
        let grown = in_use() - before;
        assert!((whole / shards..whole / shards * 21 / 20).contains(&grown), "{grown} of {whole} bytes");
    }
}
