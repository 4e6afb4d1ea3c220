//! The tile tables that a mask keeps.

use super::{
    TileLists, Tiling, classify::classify, list::list_tiles, packed_list::list_packed_tiles, walk::TileListsLaunch,
};
use crate::{
    DeviceTensor,
    algorithm::Job,
    in_place::Freshness,
    launch::{Binding, Counters, Launcher},
    rule::Depends,
    sequences::Scheduled,
};
use cubecl::ir::ElemType;
use cubecl_common::device::ServiceId;
use std::sync::{Mutex, PoisonError};

/// A mask that meets a new length at every call, as in decoding, forgets the oldest.
const SHAPES_KEPT: usize = 8;

/// Everything outside a mask that its tables depend on.
#[derive(Debug, PartialEq)]
struct Key {
    device: ServiceId,
    matrices: [usize; 2],
    queries: usize,
    keys: usize,
    /// A mask may compare floats.
    real: ElemType,
    /// Which sequences a pack has.
    packing: Option<u64>,
    overwrites: u64,
}

#[derive(Debug)]
struct Tables {
    key: Key,
    /// A pack has none.
    cells: Option<DeviceTensor>,
    lists: Vec<(Tiling, DeviceTensor)>,
}

/// The tile tables of one mask, by shape and tiling. It must never serve a second mask.
#[derive(Debug, Default)]
pub struct TableCache {
    /// The most recently used comes last.
    shapes: Mutex<Vec<Tables>>,
    freshness: Freshness,
    /// For the queues of the tiles that the mask leaves uneven.
    pub(crate) counters: Counters,
}

impl TileLists {
    pub fn absent() -> TileListsLaunch {
        TileListsLaunch::new(Binding::absent(), 0, 0, 0)
    }

    /// The lists for a kernel of `job`, built now unless the mask has them. A pack is `scheduled`.
    pub fn of(
        launcher: &mut Launcher<'_>,
        job: Job<'_>,
        tiling: Tiling,
        scheduled: Option<&Scheduled>,
    ) -> TileListsLaunch {
        let (call, job) = (job.call, job.without_gradients());
        if call.rule.keep.is_none() {
            return Self::absent();
        }
        let stamp = call.tables.freshness.stamp(launcher);
        let is_pack_fresh = call.schedules.as_ref().is_none_or(|cache| cache.freshness.stamp(launcher).is_some());
        let lists = match stamp.filter(|_| is_pack_fresh) {
            Some(overwrites) => call.tables.lists(launcher, job, tiling, scheduled, overwrites),
            None => TableCache::default().lists(launcher, job, tiling, scheduled, 0),
        };
        launcher.address([&lists]);
        Self::bind(Binding::read(&lists), &lists)
    }
}

impl TableCache {
    fn lists(
        &self,
        launcher: &mut Launcher<'_>,
        job: Job<'_>,
        tiling: Tiling,
        scheduled: Option<&Scheduled>,
        overwrites: u64,
    ) -> DeviceTensor {
        let (problem, depends) = (&job.call.problem, job.call.rule.mask_depends());
        let told_apart = |axis: Depends, size: usize| if depends.on(axis) { size } else { 1 };
        let key = Key {
            device: launcher.client.service_id(),
            matrices: [told_apart(Depends::BATCH, problem.batch), told_apart(Depends::HEAD, problem.heads)],
            queries: problem.queries,
            keys: problem.keys,
            real: problem.real(),
            packing: job.call.schedules.as_ref().map(|cache| cache.serial),
            overwrites,
        };
        // An entry is out of the list while it changes, so a panic cannot leave one half made.
        let mut shapes = self.shapes.lock().unwrap_or_else(PoisonError::into_inner);
        let mut tables = match shapes.iter().position(|tables| tables.key == key) {
            Some(found) => shapes.remove(found),
            None => Tables { cells: None, key, lists: Vec::new() },
        };
        let lists = match tables.lists.iter().find(|(known, _)| *known == tiling) {
            Some((_, lists)) => lists.clone(),
            None => {
                let matrices = tables.key.matrices;
                let lists = match scheduled {
                    Some(scheduled) => list_packed_tiles(launcher, job, scheduled, matrices[1], tiling),
                    None => {
                        let cells = tables.cells.get_or_insert_with(|| classify(launcher, job, matrices));
                        list_tiles(launcher, job, cells, tiling)
                    }
                };
                tables.lists.push((tiling, lists.clone()));
                lists
            }
        };
        if shapes.len() == SHAPES_KEPT {
            shapes.remove(0);
        }
        shapes.push(tables);
        lists
    }
}
