//! What is refused while a graph is being captured. The CPU runtime has no captures.

use super::{child, output_of, trial};
use burn::tensor::{Device, capture};
use burn_flash_attention::{CacheError, KvCache, KvCacheConfig};
use libtest_mimic::Trial;

/// A closure may change a sequence of its own, but none that outlives it.
pub fn change_sequences() {
    let device = Device::default();
    let mut cache = KvCacheConfig::new(1, 1, 16, 4).init(&device).unwrap();
    let outer = cache.open();
    let _step = cache.reserve(&[(outer, 3)]).unwrap();
    let mut refusals = Vec::new();
    drop(capture(&device, || {
        // The first run tells, and the null driver cannot record the last.
        if refusals.is_empty() {
            let own = cache.open();
            refusals.push(cache.reserve(&[(own, 1), (outer, 1)]).err());
            refusals.push(KvCache::reserve_all([(&mut cache, &[(outer, 1)])]).err());
            refusals.push(cache.keep_branch(outer, 1, &[1]).err());
            cache
                .reserve(&[(own, 2), (outer, 0)])
                .and_then(|_| cache.truncate(own, 1))
                .and_then(|()| cache.free(own))
                .unwrap();
        }
    }));
    let is_named =
        |error: &_| matches!(error, Some(CacheError::ChangedInCapture { sequence, .. }) if *sequence == outer);
    assert!(refusals.len() == 3 && refusals.iter().all(is_named), "{refusals:?}");
    assert_eq!((cache.length(outer), cache.free_pages()), (Ok(3), 3));
    assert!(cache.reserve(&[(outer, 1)]).is_ok());
}

pub fn trials() -> Vec<Trial> {
    vec![trial("captures::outer_sequences_cannot_change", || _ = output_of(&mut child(89, "capture")))]
}
