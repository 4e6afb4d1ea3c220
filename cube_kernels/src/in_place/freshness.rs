//! Knowing whether what was derived from a tensor still holds.

use crate::launch::Launcher;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

/// Any tensor may be a view of the one that was overwritten, so each overwrite outdates everything.
static OVERWRITES: AtomicU64 = AtomicU64::new(0);

pub(super) fn count_overwrite() {
    OVERWRITES.fetch_add(1, Ordering::SeqCst);
}

/// Belongs to a cache of tensors that are derived from others.
#[derive(Debug, Default)]
pub(crate) struct Freshness {
    /// Those others are part of a graph, whose user may write to them by any means at any time.
    is_recorded: AtomicBool,
}

impl Freshness {
    /// A number that must be a part of the cache's keys, or `None` if the cache is not to be used.
    ///
    /// A replayed graph must see the tensors as they are then, and what is being recorded has not run.
    /// So a recording neither uses a cache nor fills it.
    pub fn stamp(&self, launcher: &Launcher<'_>) -> Option<u64> {
        let is_recording = launcher.client.is_capturing();
        let is_recorded = self.is_recorded.fetch_or(is_recording, Ordering::Relaxed) || is_recording;
        (!is_recorded).then(|| OVERWRITES.load(Ordering::SeqCst))
    }
}
