//! Tile tables, schedules and counters outlive a call. None may be kept unwritten, or be read too early.

use crate::harness::{Array, Case, Target, as_pack, assert_equal, dirty_memory, launched, while_full};
use burn::tensor::{Int, Tensor};
use burn_flash_attention::{Attention, CachedKeys, Mask, Packing};
use cubecl::dry_run::DryRun;
use std::thread;

tests! {
    Engines: dry_run_leaves_nothing_behind, full_device_leaves_nothing_behind, streams_share_no_table;
}

/// All that keeps something between calls.
struct Keepers {
    attention: Attention,
    packing: Packing,
    keys: CachedKeys,
    x: Tensor<4>,
}

impl Keepers {
    fn new(target: &Target) -> Self {
        // On a GPU there are more tiles than multiprocessors, so that they are queued through a counter.
        let (case, device) = (Case::new([1, 2, target.size(260, 9000), 16], target.dtype()), target.plain_device());
        let x = case.q.tensor::<4>(&device, case.dtype);
        Self {
            attention: target.forced(Attention::new().mask(Mask::keep(|at| (at.q / 70).eq(at.kv / 70)))),
            packing: Packing::lengths(Tensor::<1, Int>::from_data([130, 70], &device)),
            keys: CachedKeys::contiguous(x.clone(), x.clone(), Tensor::from_data([150], &device)),
            x,
        }
    }

    fn call(&self) -> Vec<Tensor<3>> {
        let Self { attention, packing, keys, x } = self;
        let pack = as_pack(x.clone());
        vec![
            as_pack(attention.forward(x.clone(), x.clone(), x.clone())),
            attention.forward_packed(pack.clone(), pack.clone(), pack.clone(), packing),
            attention.forward_cached(pack.narrow(0, 0, 1), keys),
        ]
    }

    fn results(&self) -> Vec<Array> {
        self.call().into_iter().map(Array::of).collect()
    }
}

/// `spoil` makes the first calls of a mask, a packing and some keys.
fn assert_recovers(target: &Target, spoil: impl FnOnce(&Keepers)) {
    let expected = Keepers::new(target).results();
    dirty_memory(target, [1 << 16, 1 << 12, 1 << 8, 1 << 4]);
    let keepers = Keepers::new(target);
    target.device.sync().unwrap();
    spoil(&keepers);
    for _ in 0..2 {
        keepers.results().iter().zip(&expected).for_each(|(got, expected)| assert_equal(got, expected));
    }
}

fn dry_run_leaves_nothing_behind(target: &Target) {
    assert_recovers(target, |keepers| {
        let _dry_run = DryRun::new();
        let _unwritten = keepers.call();
        target.device.sync().unwrap();
    });
}

fn full_device_leaves_nothing_behind(target: &Target) {
    assert_recovers(target, |keepers| {
        let failed = while_full(target, || keepers.call());
        assert!(failed.into_iter().all(|out| out.try_into_data().is_err()));
    });
}

/// Nothing would order one stream's read behind the other's write.
fn streams_share_no_table(target: &Target) {
    let keepers = Keepers::new(target);
    let builders = || {
        let (_outs, mut kernels) = launched(target, || keepers.call());
        kernels.retain(|name| ["classify", "list", "schedule"].iter().any(|kind| name.contains(kind)));
        kernels
    };
    let first = builders();
    assert!(first.len() >= 4, "{first:?}");
    assert_eq!(builders(), [""; 0]);
    assert_eq!(thread::scope(|scope| scope.spawn(builders).join().unwrap()), first);
}
