//! The counters in global memory by which the cubes of a persistent kernel agree on who does what.
//!
//! The last increment returns a counter to zero, so the next launch need not clear it.

use super::scheduler::{Scheduler, Work};
use crate::{
    geometry::Job,
    launch::{Binding, Buffer, COUNTER, DeviceTensor, Launcher, StreamWords},
    tile::{SharedMemory, ptx},
};
use cubecl::prelude::*;

/// No launch has more merges than this for each multiprocessor.
pub const MERGES_PER_MULTIPROCESSOR: usize = 24;

/// Counter 0 counts the items that cubes take beyond their first. Any others count arrivals at merges.
#[derive(CubeType, CubeLaunch)]
pub struct WorkCounter {
    words: Buffer,
    /// One if cubes take every `CUBE_COUNT_X`-th item instead, and the counter is never touched.
    is_static: u32,
}

impl WorkCounter {
    /// `words` start with the counters, which are zero.
    pub fn bind(words: &DeviceTensor) -> WorkCounterLaunch {
        WorkCounterLaunch { words: Binding::restored(words), is_static: 0 }
    }

    /// Those of this stream, whose launches take turns.
    pub fn of_stream(launcher: &Launcher<'_>) -> WorkCounterLaunch {
        static COUNTERS: StreamWords = StreamWords::new();
        Self::bind(&COUNTERS.get(launcher, 1 + MERGES_PER_MULTIPROCESSOR * launcher.hardware.multiprocessors))
    }

    /// As [`Self::of_stream`], unless no cube can fall behind.
    pub fn if_needed(job: Job<'_>, work: &Work) -> WorkCounterLaunch {
        match work.is_even || work.items() <= job.launcher.hardware.multiprocessors {
            true => {
                WorkCounterLaunch { words: Binding::untouched(Binding::read(&job.inputs.q), COUNTER), is_static: 1 }
            }
            false => Self::of_stream(job.launcher),
        }
    }
}

#[cube]
impl WorkCounter {
    /// The address of one of its words.
    fn word(&self, number: u32) -> u64 {
        ptx::address_of(&self.words) + number as u64 * 4
    }

    /// For one warp: the number of its cube's item after `last`, which is past the scheduler's count if there is none.
    /// Every item must end in a take.
    pub fn take_for_warp(&self, scheduler: &Scheduler, last: u32) -> u32 {
        let mut next = last + CUBE_COUNT_X;
        if self.is_static == 0 && UNIT_POS_X % 32 == 0 {
            next = CUBE_COUNT_X + ptx::atomic_increment(self.word(0u32), scheduler.count() - 1, false);
        }
        ptx::uniform(next)
    }

    /// For a whole cube: the number of its next item. Either each of the `items` ends in a take, or none does.
    pub fn take_for_cube(&self, scratch: SharedMemory, items: u32) -> u32 {
        let taken = self.arrive(scratch.word(0u32), 0u32, items, comptime!(None));
        // All units must have read the scratch word before the next item's loads overwrite it.
        ptx::cube_sync();
        CUBE_COUNT_X + taken
    }

    /// Whether the cube is the last of `members` to come to a merge. If so, it can load what they have stored. With a
    /// named `barrier`, only the cube's first two warpgroups take part.
    pub fn is_last(&self, scratch: u32, merge: u32, members: u32, #[comptime] barrier: Option<u32>) -> bool {
        self.arrive(scratch, 1 + merge, members, barrier) == members - 1
    }

    /// The earlier of a counter's `arrivals`. The cube learns that through the word at `scratch`.
    fn arrive(&self, scratch: u32, counter: u32, arrivals: u32, #[comptime] barrier: Option<u32>) -> u32 {
        // All units must be done with the scratch word, and their stores must come before the increment.
        meet(barrier);
        if UNIT_POS_X == 0 {
            ptx::store_own_shared(scratch, ptx::atomic_increment(self.word(counter), arrivals - 1, true));
        }
        // The word must be written before any unit reads it.
        meet(barrier);
        ptx::load_shared::<u32>(scratch)
    }
}

#[cube]
fn meet(#[comptime] barrier: Option<u32>) {
    if comptime!(barrier.is_some()) { ptx::warpgroup_pair_sync(comptime!(barrier.unwrap())) } else { ptx::cube_sync() }
}
