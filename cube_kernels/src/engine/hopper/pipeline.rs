//! Handing shared memory back and forth between the loading warp and the computing warps.

use crate::engine::tensor_core::{lanes::lane, order::Place, ptx};
use cubecl::prelude::*;

/// The barriers of a ring of buffers. Both sides number their uses of it 0, 1, 2, and so on.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Ring {
    /// For each stage, one that says "full" and one that says "empty".
    barriers: u32,
    #[cube(comptime)]
    stages: u32,
}

/// The bytes that a ring's barriers take for each stage.
pub(super) const STAGE_BYTES: usize = 16;

#[cube]
impl Ring {
    pub fn new(barriers: u32, #[comptime] stages: usize) -> Ring {
        Ring { barriers, stages: comptime!(stages as u32) }
    }

    /// For one thread, before a cube-wide barrier.
    pub fn init(&self, #[comptime] groups: usize) {
        #[unroll]
        for stage in 0..self.stages {
            ptx::barrier_init(self.full(stage), 1usize);
            ptx::barrier_init(self.full(stage) + 8, comptime!(groups * 4));
        }
    }

    /// The offset of a use's buffer, if each has `bytes`.
    pub fn offset(&self, turn: u32, #[comptime] bytes: usize) -> u32 {
        turn % self.stages * comptime!(bytes as u32)
    }

    fn full(&self, turn: u32) -> u32 {
        self.barriers + self.offset(turn, STAGE_BYTES)
    }

    /// The loader waits until the buffer is free.
    pub fn wait_empty(&self, turn: u32) {
        ptx::barrier_wait(self.full(turn) + 8, ((turn / self.stages) & 1) ^ 1);
    }

    /// The loader promises `bytes`, and gets the barrier on which its copies must count them.
    pub fn promise(&self, turn: u32, #[comptime] bytes: usize) -> u32 {
        ptx::barrier_expect(self.full(turn), bytes);
        self.full(turn)
    }

    pub fn wait_full(&self, turn: u32) {
        ptx::barrier_wait(self.full(turn), (turn / self.stages) & 1);
    }

    /// Every computing warp must do this once for each use, when it has finished reading.
    pub fn release_if(&self, condition: bool, turn: u32) {
        ptx::barrier_arrive_if(condition && lane() == 0, self.full(turn) + 8);
    }

    pub fn release(&self, turn: u32) {
        self.release_if(true, turn);
    }

    /// Releases a buffer unread. Without the wait, that could count towards the buffer's previous use.
    pub fn pass_over(&self, turn: u32) {
        self.wait_full(turn);
        self.release(turn);
    }
}

/// Tells the computing warps which item is next, together with the tiles that stay in shared memory
/// throughout it. The loader has time to spare, so it works out where the item lies.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Mailbox {
    pub ring: Ring,
    slots: u32,
}

const SLOT_BYTES: usize = 16;
/// For each stage.
pub(super) const MAILBOX_BYTES: usize = STAGE_BYTES + SLOT_BYTES;
/// Stands for a tile when there are no more.
const NO_TILE: u32 = u32::MAX;

#[cube]
impl Mailbox {
    pub fn new(address: u32, #[comptime] stages: usize) -> Mailbox {
        Mailbox { ring: Ring::new(address, stages), slots: address + comptime!((stages * STAGE_BYTES) as u32) }
    }

    /// As [`Ring::promise`], after waiting until the buffer is free.
    pub fn post(&self, turn: u32, place: Place, #[comptime] bytes: usize) -> u32 {
        let slot = self.slots + self.ring.offset(turn, SLOT_BYTES);
        self.ring.wait_empty(turn);
        ptx::store_shared(slot, place.tile);
        ptx::store_shared(slot + 4, place.head);
        ptx::store_shared(slot + 8, place.batch);
        self.ring.promise(turn, bytes)
    }

    pub fn close(&self, turn: u32) {
        self.post(turn, Place { batch: 0u32, head: 0u32, tile: NO_TILE }, 0usize);
    }

    fn word(&self, turn: u32, #[comptime] word: u32) -> u32 {
        ptx::uniform(ptx::load_shared::<u32>(self.slots + self.ring.offset(turn, SLOT_BYTES) + comptime!(4 * word)))
    }

    /// Waits for the next post, and tells if it is an item.
    pub fn has_item(&self, turn: u32) -> bool {
        self.ring.wait_full(turn);
        self.word(turn, 0u32) != NO_TILE
    }

    pub fn place(&self, turn: u32) -> Place {
        Place { batch: self.word(turn, 2u32), head: self.word(turn, 1u32), tile: self.word(turn, 0u32) }
    }
}

/// The right to start products goes round the computing warpgroups, so that one's softmax falls beside
/// another's products. It keeps going from item to item.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Baton {
    group: u32,
    #[cube(comptime)]
    groups: u32,
    #[cube(comptime)]
    is_used: bool,
}

#[cube]
impl Baton {
    /// The last warpgroup gives it to the first.
    pub fn new(group: u32, #[comptime] groups: usize, #[comptime] is_used: bool) -> Baton {
        let baton = Baton { group, groups: comptime!(groups as u32), is_used };
        if group == comptime!(groups as u32 - 1) {
            baton.pass();
        }
        baton
    }

    pub fn take(&self) {
        if comptime!(self.is_used) {
            ptx::pair_sync(1 + self.group);
        }
    }

    pub fn pass(&self) {
        if comptime!(self.is_used) {
            ptx::pair_arrive(select(self.group == comptime!(self.groups - 1), 1u32, self.group + 2));
        }
    }

    /// The first warpgroup takes it back, so that the cube leaves no barrier half arrived.
    pub fn put_away(&self) {
        if self.group == 0 {
            self.take();
        }
    }
}

/// Registers for each thread of the loading warpgroup and of a computing one; 512 in all.
pub(super) fn register_split(groups: usize) -> (usize, usize) {
    match groups {
        2 => (24, 240),
        3 => (32, 160),
        _ => unreachable!("a cube has two or three computing warpgroups"),
    }
}
