//! The schedules that a set of sequences keeps, so that layers share them.

use super::{build::build, splitting::Splitting, work_list::Schedule};
use crate::{
    geometry::{Job, Tier, Tiling},
    launch::{Freshness, Memo, Version},
    problem::Band,
};
use cubecl::prelude::Client;

/// Enough for both passes of a model that has a few kinds of layer.
const SCHEDULES_KEPT: usize = 12;

/// Everything that a schedule depends on.
#[derive(Debug, PartialEq)]
struct Key {
    tiling: Tiling,
    splitting: Splitting,
    tier: Tier,
    /// Queries, keys, and query heads for each key head.
    sizes: [usize; 3],
    band: Band,
    /// Of the offsets and lengths.
    versions: Vec<Version>,
}

/// The schedules of one set of sequences. It must never serve a second.
#[derive(Debug, Default)]
pub struct ScheduleCache {
    freshness: Freshness,
    known: Memo<Key, Schedule, SCHEDULES_KEPT>,
}

impl ScheduleCache {
    /// For tests: of each schedule that is kept, the number of splits of every tile. This waits for the device.
    pub fn splits(&self, client: &Client) -> Vec<Vec<usize>> {
        self.known.values().iter().map(|schedule| schedule.read_splits(client)).collect()
    }

    /// Built now unless it is kept.
    pub(super) fn get(&self, job: Job<'_>, tiling: Tiling, splitting: Splitting) -> Schedule {
        let Job { launcher, problem, .. } = job;
        // Unless the list splits tiles, kernels that differ only in their columns or their splits share it.
        let (tiling, splitting) = match splitting {
            Splitting::Listed { .. } => (tiling, splitting),
            Splitting::Even(_) => (Tiling { columns: 0, is_split: false, ..tiling }, Splitting::NONE),
        };
        let is_kept = self.freshness.may_keep(launcher);
        let key = is_kept.then(|| {
            // The block table comes last, and is not read.
            let mut read: Vec<_> = job.inputs.sequences.iter().collect();
            read.truncate(read.len() - usize::from(problem.is_paged));
            let (sizes, versions) =
                ([problem.queries, problem.keys, problem.group()], read.iter().map(|t| t.version()));
            Key { tiling, splitting, tier: job.tier, sizes, band: problem.band, versions: versions.collect() }
        });
        let schedule = self.known.get(launcher, key, || build(job, tiling, splitting, is_kept));
        launcher.address([&schedule.entries]);
        schedule
    }
}
