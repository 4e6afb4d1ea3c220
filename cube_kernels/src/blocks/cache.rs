//! The tile tables that a mask keeps.

use super::{TileLists, Tiling, classify::classify, list::list_tiles, walk::TileListsLaunch};
use crate::{
    DeviceTensor,
    algorithm::Job,
    launch::{Binding, Launcher},
    rule::Depends,
};
use cubecl::ir::ElemType;
use cubecl_common::device::ServiceId;
use std::sync::{
    Mutex, PoisonError,
    atomic::{AtomicBool, Ordering},
};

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
}

#[derive(Debug)]
struct Tables {
    key: Key,
    cells: DeviceTensor,
    lists: Vec<(Tiling, DeviceTensor)>,
}

/// The tile tables of one mask, by shape and tiling. It must never serve a second mask.
#[derive(Debug, Default)]
pub struct TableCache {
    /// The most recently used comes last.
    shapes: Mutex<Vec<Tables>>,
    /// The mask is part of a graph, whose user may overwrite its tensors in place at any time.
    is_recorded: AtomicBool,
}

impl TileLists {
    /// The lists for a kernel of `job`, built now unless the mask has them.
    pub fn of(launcher: &mut Launcher<'_>, job: Job<'_>, tiling: Tiling) -> TileListsLaunch {
        let call = job.call;
        if call.rule.keep.is_none() {
            return TileListsLaunch::new(Binding::absent(), 0, 0, 0);
        }
        // A replayed graph must see the mask's tensors as they are then, and what is being recorded
        // has not run. So a recording neither uses the cache nor fills it.
        let is_recording = launcher.client.is_capturing();
        let lists = match call.tables.is_recorded.fetch_or(is_recording, Ordering::Relaxed) || is_recording {
            true => TableCache::default().lists(launcher, job.without_gradients(), tiling),
            false => call.tables.lists(launcher, job.without_gradients(), tiling),
        };
        launcher.address([&lists]);
        Self::bind(Binding::read(&lists), &lists)
    }
}

impl TableCache {
    fn lists(&self, launcher: &mut Launcher<'_>, job: Job<'_>, tiling: Tiling) -> DeviceTensor {
        let (problem, depends) = (&job.call.problem, job.call.rule.mask_depends());
        let told_apart = |axis: Depends, size: usize| if depends.on(axis) { size } else { 1 };
        let key = Key {
            device: launcher.client.service_id(),
            matrices: [told_apart(Depends::BATCH, problem.batch), told_apart(Depends::HEAD, problem.heads)],
            queries: problem.queries,
            keys: problem.keys,
            real: problem.real(),
        };
        // An entry is out of the list while it changes, so a panic cannot leave one half made.
        let mut shapes = self.shapes.lock().unwrap_or_else(PoisonError::into_inner);
        let mut tables = match shapes.iter().position(|tables| tables.key == key) {
            Some(found) => shapes.remove(found),
            None => Tables { cells: classify(launcher, job, key.matrices), key, lists: Vec::new() },
        };
        let lists = match tables.lists.iter().find(|(known, _)| *known == tiling) {
            Some((_, lists)) => lists.clone(),
            None => {
                let lists = list_tiles(launcher, job, &tables.cells, tiling);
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
