//! Handing shared memory back and forth between the producer warp and the consumer warps.

use crate::{
    engine::tensor_core::lane,
    schedule::TileCoord,
    tile::{Allocator, Region, SharedMemory, ptx},
};
use cubecl::prelude::*;

/// Who arrives to release a stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Release {
    /// One lane of each warp, in so many cubes of the cluster. Their producers all write to each one's stage, so *empty*
    /// counts the consumers of all.
    ByWarp { cubes: usize },
    /// Every lane, which costs up to 2% in a mainloop. It is for stages where `racecheck` reports the lanes' own reads: it
    /// does not take a warp's sync to order them before one lane's arrival.
    ByLane,
}

impl Release {
    fn cubes(self) -> usize {
        match self {
            Self::ByWarp { cubes } => cubes,
            Self::ByLane => 1,
        }
    }

    fn arrivals_of_a_warp(self) -> usize {
        match self {
            Self::ByWarp { cubes } => cubes,
            Self::ByLane => 32,
        }
    }
}

/// The mbarriers of a circular buffer. Both sides count their iterations from 0, and the count gives stage and phase.
///
/// Each stage has two. *Full* completes when the producer's copies have landed, and keeps consumers from reading too
/// early. *Empty* completes when every consumer warp has released the stage, and keeps the producer from overwriting it.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Pipeline {
    shared: SharedMemory,
    #[cube(comptime)]
    barriers: Region,
    #[cube(comptime)]
    release: Release,
}

impl Pipeline {
    pub fn allocate(memory: &mut Allocator, stages: usize) -> Region {
        memory.words(4, stages)
    }
}

#[cube]
impl Pipeline {
    pub fn new(shared: SharedMemory, #[comptime] barriers: Region, #[comptime] release: Release) -> Pipeline {
        Pipeline { shared, barriers, release }
    }

    fn full(&self, iter: u32) -> u32 {
        self.shared.stage(self.barriers, iter).word(0u32)
    }

    fn empty(&self, iter: u32) -> u32 {
        self.shared.stage(self.barriers, iter).word(2u32)
    }

    fn phase(&self, iter: u32) -> u32 {
        (iter / comptime!(self.barriers.count as u32)) & 1
    }

    /// For one thread, before a cube-wide barrier. So many warpgroups consume.
    pub fn init(&self, #[comptime] groups: usize) {
        self.init_for(1usize, groups);
    }

    /// As [`Self::init`], if so many `warps` produce.
    pub fn init_for(&self, #[comptime] warps: usize, #[comptime] groups: usize) {
        #[unroll]
        for stage in 0..comptime!(self.barriers.count as u32) {
            ptx::mbarrier_init(self.full(stage), warps);
            ptx::mbarrier_init(self.empty(stage), comptime!(self.release.arrivals_of_a_warp() * groups * 4));
        }
    }

    /// Waits until the stage is free.
    pub fn producer_acquire(&self, iter: u32) {
        ptx::mbarrier_wait(self.empty(iter), self.phase(iter) ^ 1);
    }

    /// After so many `iterations`, keeps the cube alive until no other can still arrive at its barriers.
    pub fn producer_tail(&self, iterations: u32) {
        #[unroll]
        for stage in 0..comptime!(if self.release.cubes() > 1 { self.barriers.count as u32 } else { 0 }) {
            self.producer_acquire(iterations + stage);
        }
    }

    /// Announces copies of `bytes` in all, and gives the barrier on which they must count them.
    pub fn producer_expect(&self, iter: u32, #[comptime] bytes: usize) -> u32 {
        ptx::mbarrier_expect(self.full(iter), bytes);
        self.full(iter)
    }

    /// Each producer warp that has written to the stage itself hands its share to the products.
    pub fn producer_commit(&self, iter: u32) {
        ptx::fence_async();
        ptx::warp_sync();
        ptx::mbarrier_arrive_if(lane() == 0, self.full(iter));
    }

    pub fn consumer_wait(&self, iter: u32) {
        ptx::mbarrier_wait(self.full(iter), self.phase(iter));
    }

    /// Every consumer warp must do this once in each iteration, when it has finished reading.
    pub fn consumer_release_if(&self, condition: bool, iter: u32) {
        let cubes = comptime!(self.release.cubes() as u32);
        if comptime!(self.release == Release::ByLane) {
            ptx::mbarrier_arrive_if(condition, self.empty(iter));
        } else {
            // An arrival orders only that lane's own reads.
            ptx::warp_sync();
            if comptime!(cubes == 1) {
                ptx::mbarrier_arrive_if(condition && lane() == 0, self.empty(iter));
            } else {
                ptx::mbarrier_arrive_in_cluster_if(condition && lane() < cubes, self.empty(iter), lane() % cubes);
            }
        }
    }

    pub fn consumer_release(&self, iter: u32) {
        self.consumer_release_if(true, iter);
    }

    /// Releases a stage unread. Without the wait, that could count towards the stage's previous iteration.
    pub fn consumer_skip(&self, iter: u32) {
        self.consumer_wait(iter);
        self.consumer_release(iter);
    }
}

/// The barriers of an [`ItemQueue`], and its words.
pub type QueueLayout = [Region; 2];

/// Stands for a tile when there are no more.
const NO_TILE: u32 = u32::MAX;

/// A pipeline that tells consumers which item is the cube's `nth`. The tiles that stay in shared memory throughout an
/// item arrive on the same barrier. The producer has time to spare, so it is the one to locate the item.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct ItemQueue {
    pub pipeline: Pipeline,
    #[cube(comptime)]
    coords: Region,
}

impl ItemQueue {
    pub fn allocate(memory: &mut Allocator, stages: usize) -> QueueLayout {
        [Pipeline::allocate(memory, stages), memory.words(4, stages)]
    }
}

#[cube]
impl ItemQueue {
    pub fn new(shared: SharedMemory, #[comptime] layout: QueueLayout) -> ItemQueue {
        ItemQueue {
            pipeline: Pipeline::new(shared, comptime!(layout[0]), comptime!(Release::ByLane)),
            coords: comptime!(layout[1]),
        }
    }

    /// Waits until the stage is free, and gives the barrier for the `bytes` of the item's tiles.
    pub fn push(&self, nth: u32, coord: TileCoord, #[comptime] bytes: usize) -> u32 {
        let words = self.pipeline.shared.stage(self.coords, nth);
        self.pipeline.producer_acquire(nth);
        ptx::store_shared(words.word(0u32), coord.tile);
        ptx::store_shared(words.word(1u32), coord.head);
        ptx::store_shared(words.word(2u32), coord.batch);
        self.pipeline.producer_expect(nth, bytes)
    }

    /// Says that there are no more items.
    pub fn close(&self, nth: u32) {
        self.push(nth, TileCoord { batch: 0u32, head: 0u32, tile: NO_TILE }, 0usize);
    }

    fn read(&self, words: SharedMemory, #[comptime] word: u32) -> u32 {
        ptx::uniform(ptx::load_shared::<u32>(words.word(word)))
    }

    /// Waits for the producer, and tells if it has pushed an item.
    pub fn has_item(&self, nth: u32) -> bool {
        let words = self.pipeline.shared.stage(self.coords, nth);
        self.pipeline.consumer_wait(nth);
        self.read(words, 0u32) != NO_TILE
    }

    pub fn coord(&self, nth: u32) -> TileCoord {
        let words = self.pipeline.shared.stage(self.coords, nth);
        TileCoord { batch: self.read(words, 2u32), head: self.read(words, 1u32), tile: self.read(words, 0u32) }
    }
}
