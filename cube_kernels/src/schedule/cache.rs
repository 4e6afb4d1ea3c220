//! The schedules that a set of sequences keeps, so that layers share them.

use super::{
    build::build,
    work_list::{Schedule, Splitting},
};
use crate::{
    geometry::{Job, Tiling},
    launch::{Freshness, Memo, Version},
    problem::Band,
};
use cubecl::prelude::Client;

/// Enough for both passes of a model that has a few kinds of layer.
const SCHEDULES_KEPT: usize = 8;

/// Everything that a schedule depends on.
#[derive(Debug, PartialEq)]
struct Key {
    tiling: Tiling,
    splitting: Splitting,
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
        // The entries of a pack do not depend on the columns, so kernels that differ only in those share them.
        let tiling = if problem.is_cached() { tiling } else { Tiling { columns: 0, ..tiling } };
        let is_kept = self.freshness.may_keep(launcher);
        let key = is_kept.then(|| {
            // The block table comes last, and is not read.
            let mut read: Vec<_> = job.inputs.sequences.iter().collect();
            read.truncate(read.len() - usize::from(problem.is_paged));
            let (sizes, versions) =
                ([problem.queries, problem.keys, problem.group()], read.iter().map(|t| t.version()));
            Key { tiling, splitting, sizes, band: problem.band, versions: versions.collect() }
        });
        let schedule = self.known.get(launcher, key, || build(job, tiling, splitting, is_kept));
        launcher.address([&schedule.entries]);
        schedule
    }
}
