//! The schedules that a set of sequences keeps, so that layers share them.

use super::{Cut, Fold, Scheduled, Workspace, survey::survey};
use crate::{Band, Problem, algorithm::Job, blocks::Tiling, in_place::Freshness, launch::Launcher};
use cubecl_environment::stream::StreamId;
use std::sync::{
    Mutex, PoisonError,
    atomic::{AtomicU64, Ordering},
};

/// Enough for both passes of a model that has a few kinds of layer.
const SCHEDULES_KEPT: usize = 8;

/// Everything outside the sequences that a schedule depends on.
#[derive(Debug, PartialEq)]
struct Key {
    cut: Cut,
    wanted: usize,
    workspace: Workspace,
    /// Launches that share a workspace must take turns, as those of one stream do.
    stream: Option<StreamId>,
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
    /// The latest comes last.
    known: Mutex<Vec<(Key, Scheduled)>>,
}

impl Default for ScheduleCache {
    fn default() -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        Self {
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            freshness: Freshness::default(),
            known: Mutex::default(),
        }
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
        let Some(overwrites) = cache.freshness.stamp(launcher) else {
            return survey(launcher, job, cut, wanted, workspace);
        };
        let group = problem.heads / problem.key_heads;
        let (Problem { queries, keys, band, .. }, stream) = (*problem, (workspace.words > 0).then(StreamId::current));
        let key = Key { cut, wanted, workspace, stream, queries, keys, group, band, overwrites };
        let mut known = cache.known.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, scheduled)) = known.iter().find(|(known, _)| *known == key) {
            launcher.address([&scheduled.entries]);
            return scheduled.clone();
        }
        let scheduled = survey(launcher, job, cut, wanted, workspace);
        if known.len() == SCHEDULES_KEPT {
            known.remove(0);
        }
        known.push((key, scheduled.clone()));
        scheduled
    }
}
