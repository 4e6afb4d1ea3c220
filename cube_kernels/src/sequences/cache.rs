//! The schedules that a set of sequences keeps, so that layers share them.

use super::{Cut, Fold, Scheduled, Workspace, survey::survey};
use crate::{
    Band, Problem,
    algorithm::Job,
    blocks::Tiling,
    in_place::Freshness,
    launch::{Launcher, Memo},
};
use cubecl::prelude::Client;
use std::sync::atomic::{AtomicU64, Ordering};

/// Enough for both passes of a model that has a few kinds of layer.
const SCHEDULES_KEPT: usize = 8;

/// Everything outside the sequences that a schedule depends on.
#[derive(Debug, PartialEq)]
struct Key {
    cut: Cut,
    wanted: usize,
    workspace: Workspace,
    queries: usize,
    keys: usize,
    group: usize,
    band: Band,
    overwrites: u64,
}

/// The schedules of one set of sequences. It must never serve a second.
#[derive(Debug)]
pub struct ScheduleCache {
    /// Tells these sequences from all others.
    pub(crate) serial: u64,
    pub(crate) freshness: Freshness,
    known: Memo<Key, Scheduled, SCHEDULES_KEPT>,
}

impl Default for ScheduleCache {
    fn default() -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        Self { serial: SERIAL.fetch_add(1, Ordering::Relaxed), freshness: Freshness::default(), known: Memo::default() }
    }
}

impl ScheduleCache {
    /// For tests: of each schedule that is kept, the number of parts of every tile. This waits for the device.
    pub fn parts(&self, client: &Client) -> Vec<Vec<usize>> {
        self.known.values().iter().map(|scheduled| scheduled.read_parts(client)).collect()
    }
}

impl Scheduled {
    /// The schedule of a packed call, or `None` for a dense one.
    pub fn packed(launcher: &mut Launcher<'_>, job: Job<'_>, tiling: Tiling) -> Option<Self> {
        let cut = Cut::Packed { rows: tiling.rows, transposed: tiling.transposed };
        job.call.schedules.as_ref().map(|_| Self::of(launcher, job, cut, 0, Workspace::NONE))
    }

    /// The schedule of a cached call. Tiles are split until there are about `wanted` entries.
    pub fn cached(launcher: &mut Launcher<'_>, job: Job<'_>, fold: Fold, wanted: usize, workspace: Workspace) -> Self {
        Self::of(launcher, job, Cut::Cached(fold), wanted, workspace)
    }

    /// Built now unless the sequences have it.
    fn of(launcher: &mut Launcher<'_>, job: Job<'_>, cut: Cut, wanted: usize, workspace: Workspace) -> Self {
        let (problem, cache) = (&job.call.problem, job.call.schedules.as_ref().expect("the call is not dense"));
        let (Problem { queries, keys, band, .. }, group) = (*problem, problem.heads / problem.key_heads);
        let key = |overwrites| Key { cut, wanted, workspace, queries, keys, group, band, overwrites };
        let key = cache.freshness.stamp(launcher).map(key);
        let scheduled = cache.known.get(launcher, key, |launcher| survey(launcher, job, cut, wanted, workspace));
        launcher.address([&scheduled.entries]);
        scheduled
    }
}
