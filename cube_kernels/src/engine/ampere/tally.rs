//! The counters by which the cubes of a decoding kernel agree on who does what.

use crate::{engine::tensor_core::ptx, launch::Buffer, sequences::Scheduled};
use cubecl::prelude::*;

/// The schedule's workspace. Its first counter is for the items that cubes take beyond their first, and the
/// others are for joins.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Tally {
    workspace: Buffer,
}

impl Tally {
    pub fn counters(joins: usize) -> usize {
        1 + joins
    }

    pub fn bind(scheduled: &Scheduled) -> TallyLaunch {
        TallyLaunch::new(scheduled.workspace())
    }
}

#[cube]
impl Tally {
    /// The address of a word of the workspace.
    pub fn word(&self, number: u32) -> u64 {
        ptx::address_of(&self.workspace) + number as u64 * 4
    }

    /// The earlier arrivals at a counter, which the last of `arrivals` returns to zero. For the whole cube, which
    /// learns the count through the word at `scratch` in shared memory.
    fn count(&self, scratch: u32, counter: u32, arrivals: u32) -> u32 {
        ptx::meet();
        if UNIT_POS_X == 0 {
            let earlier = ptx::arrive(self.word(counter), arrivals - 1);
            ptx::store_own_shared(scratch, earlier);
        }
        ptx::meet();
        ptx::load_shared::<u32>(scratch)
    }

    /// Whether the cube is the last of `members` to come to a join. If so, it can load what they have stored.
    pub fn is_last(&self, scratch: u32, join: u32, members: u32) -> bool {
        self.count(scratch, 1 + join, members) == members - 1
    }

    /// The cube's next item: `items` or more if there is none. Either every item ends in a take, or none does.
    pub fn take(&self, scratch: u32, items: u32) -> u32 {
        let taken = self.count(scratch, 0u32, items);
        // The next item's loads overwrite the word.
        ptx::meet();
        CUBE_COUNT_X + taken
    }
}
