//! Handing shared memory back and forth between the loading warp and the computing warps.

use crate::engine::tensor_core::{lanes::lane, ptx};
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
}

/// Tells the computing warps which piece of work is next, together with the tiles that stay in
/// shared memory throughout it.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Mailbox {
    pub ring: Ring,
    slot: u32,
}

pub(super) const MAILBOX_BYTES: usize = 2 * STAGE_BYTES;

#[cube]
impl Mailbox {
    pub fn new(address: u32) -> Mailbox {
        Mailbox { ring: Ring::new(address, 1usize), slot: address + comptime!(STAGE_BYTES as u32) }
    }

    /// As [`Ring::promise`], after waiting until the last piece's tiles are free.
    pub fn post(&self, turn: u32, item: u32, #[comptime] bytes: usize) -> u32 {
        self.ring.wait_empty(turn);
        ptx::store_shared(self.slot, item);
        self.ring.promise(turn, bytes)
    }

    pub fn receive(&self, turn: u32) -> u32 {
        self.ring.wait_full(turn);
        ptx::uniform(ptx::load_shared::<u32>(self.slot))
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
