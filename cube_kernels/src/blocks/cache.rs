//! The tile tables that a mask keeps.

use super::{
    TileLists, Tiling, classify::classify, list::list_tiles, packed_list::list_packed_tiles, walk::TileListsLaunch,
};
use crate::{
    DeviceTensor,
    algorithm::Job,
    in_place::Freshness,
    launch::{Binding, Counters, Launcher, Memo},
    rule::Depends,
    sequences::Scheduled,
};
use cubecl::ir::ElemType;

/// A mask that meets a new length at every call, as in decoding, forgets the oldest.
const SHAPES_KEPT: usize = 8;
/// A shape has one for forward, and up to two for backward.
const LISTS_KEPT: usize = 3 * SHAPES_KEPT;

/// Everything outside a mask that its tables depend on.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Key {
    matrices: [usize; 2],
    queries: usize,
    keys: usize,
    /// A mask may compare floats.
    real: ElemType,
    /// Which sequences a pack has.
    packing: Option<u64>,
    overwrites: u64,
}

/// The tile tables of one mask, by shape and tiling. It must never serve a second mask.
#[derive(Debug, Default)]
pub struct TableCache {
    /// A pack has none.
    cells: Memo<Key, DeviceTensor, SHAPES_KEPT>,
    lists: Memo<(Key, Tiling), DeviceTensor, LISTS_KEPT>,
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
        let (problem, tables, depends) = (&call.problem, &call.tables, call.rule.mask_depends());
        let told_apart = |axis: Depends, size: usize| if depends.on(axis) { size } else { 1 };
        let matrices = [told_apart(Depends::BATCH, problem.batch), told_apart(Depends::HEAD, problem.heads)];
        let stamp = tables.freshness.stamp(launcher);
        let is_pack_fresh = call.schedules.as_ref().is_none_or(|cache| cache.freshness.stamp(launcher).is_some());
        let key = stamp.filter(|_| is_pack_fresh).map(|overwrites| Key {
            matrices,
            queries: problem.queries,
            keys: problem.keys,
            real: problem.real(),
            packing: call.schedules.as_ref().map(|cache| cache.serial),
            overwrites,
        });
        let lists = tables.lists.get(launcher, key.zip(Some(tiling)), |launcher| match scheduled {
            Some(scheduled) => list_packed_tiles(launcher, job, scheduled, matrices[1], tiling),
            None => {
                let cells = tables.cells.get(launcher, key, |launcher| classify(launcher, job, matrices));
                list_tiles(launcher, job, &cells, tiling)
            }
        });
        launcher.address([&lists]);
        Self::bind(Binding::read(&lists), &lists)
    }
}
